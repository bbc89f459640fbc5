"""Files to a Trace, in one direction: bytes, pages of records, fields, rows. See pipeline.py."""
