"""The one way in for text files of rows: traces, measurements and kernel timings."""
