"""Runs tasks in this process, on local cores or on a Dask cluster, with the same results."""
