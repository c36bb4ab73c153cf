"""Writers of made-up sources, which share no code with rlhub's readers. The tests use them too."""
