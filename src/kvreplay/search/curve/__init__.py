"""`kvreplay curve`: hits against capacity."""
