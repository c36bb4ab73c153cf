"""The networks that algorithms are built from, and the scaling around them."""
