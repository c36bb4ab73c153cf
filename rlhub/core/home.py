"""Where the cache is."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    return Path(os.environ.get("RLHUB_HOME") or platformdirs.user_cache_dir("rlhub")).expanduser().absolute()
