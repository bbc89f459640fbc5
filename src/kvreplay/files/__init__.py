"""Reading settings from files, and writing outputs without harm to a user's own."""
