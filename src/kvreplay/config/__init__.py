"""How options are declared and checked, and the units that they take."""
