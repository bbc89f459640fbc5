"""What starts a planned deployment: a module for each engine's flags, and one for each stack."""
