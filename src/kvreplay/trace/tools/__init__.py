"""What makes, changes, describes or writes a whole trace."""
