"""An experiment's figures, and whether they meet its target."""
