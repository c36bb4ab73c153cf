"""Runs that take a moment."""

TINY = {"batch_size": 16, "hidden_sizes": (8,), "eval_episodes": 0}


def weights(run):
    return run.summary["weights_sha256"]


TINY_FLAGS = ["--batch-size", 16, "--hidden-sizes", 8, "--eval-episodes", 0]


SHORT = ["--steps", 6, "--batch-size", 8, "--hidden-sizes", 8, "--eval-episodes", 1]
"""The flags of a whole run, with an evaluation."""
