"""`compare`: a log's simulation beside what the log observed."""
