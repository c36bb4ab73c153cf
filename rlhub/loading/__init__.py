"""From an id, a path or arrays in memory to a store in the cache."""
