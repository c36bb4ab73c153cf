"""Small readers that converters share. None of them runs code from a file."""
