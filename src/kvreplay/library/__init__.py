"""What `import kvreplay` offers: functions that take keywords, and their results."""
