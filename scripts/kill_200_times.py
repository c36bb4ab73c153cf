"""The whole set of SIGKILL tests: 34 seeded moments in each of six kinds of work. CI runs three of each."""

import os
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    os.environ["RLHUB_KILLS"] = "34"
    sys.exit(pytest.main(["-v", str(Path(__file__).parents[1] / "tests/loading/test_kills.py"), *sys.argv[1:]]))
