"""Bytes to pages of unchecked values: compression, encodings, JSON, CSV, Parquet and Arrow."""
