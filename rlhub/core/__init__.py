"""What every other layer is built on: episodes, sources, spaces, trees of arrays, limits and messages."""
