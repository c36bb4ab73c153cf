"""What the tests share: made-up data, loopback servers and comparisons."""
