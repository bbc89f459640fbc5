"""The commands that start a deployment on a real engine."""
