"""Programs for lerobot's own interpreter, which has no rlhub."""
