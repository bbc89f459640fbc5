"""What `--out` saves, and how it is read back."""
