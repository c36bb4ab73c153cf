"""Fixtures around one registry id."""

import shutil
from dataclasses import replace

import pytest

import rlhub
from rlhub.loading import registry

from support.procgen import ARCHIVE, BIGFISH, ID


@pytest.fixture
def clean(tmp_path):
    """The digest of an undisturbed conversion."""
    (tmp_path / "bigfish.tar.xz").write_bytes(ARCHIVE)
    ds = rlhub.load_dataset(tmp_path / "bigfish.tar.xz")
    shutil.rmtree(tmp_path / "cache")
    return ds.digest


@pytest.fixture
def host(mirror):
    """A mirror that has the id's archive."""
    mirror.add(BIGFISH, ARCHIVE)
    return mirror


@pytest.fixture
def change_entry(monkeypatch):
    """Replaces fields of the id's registry entry."""
    spec = registry.find_spec(ID)
    return lambda **changes: monkeypatch.setattr(registry, "listed_spec", lambda _name: replace(spec, **changes))
