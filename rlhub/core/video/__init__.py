"""Video: reading its files, indexing their packets, and decoding any frames from those."""
