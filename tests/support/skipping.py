"""Skips that CI turns into failures."""

import os

import pytest


def skip_unless_forbidden(reason):
    (pytest.fail if os.environ.get("RLHUB_NO_SKIPS") else pytest.skip)(reason)
