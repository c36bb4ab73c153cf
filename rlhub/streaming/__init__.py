"""`stream=True`: a dataset whose tables are in the cache, and whose frames are fetched as batches need them."""
