"""rlhub's pytest plug-in. It lies outside the package, so that a test run which does not use it never imports rlhub."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from rlhub import Dataset


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = "what rlhub_dataset does when the data is neither cached nor reachable: skip (the default) or fail"
    parser.getgroup("rlhub").addoption("--rlhub-offline", choices=("skip", "fail"), help=meaning)
    parser.addini("rlhub_offline", meaning, default="skip")


@pytest.fixture(scope="session")
def rlhub_dataset(pytestconfig: pytest.Config) -> Callable[..., Dataset]:
    """`rlhub_dataset("bigfish-1M_E", max_steps=100)` is real data from the cache, with load_dataset's options."""
    from rlhub import load_dataset
    from rlhub.errors import UnreachableError

    when_offline = pytestconfig.getoption("rlhub_offline") or pytestconfig.getini("rlhub_offline")
    if when_offline not in ("skip", "fail"):
        raise pytest.UsageError(f"rlhub_offline is skip or fail, not {when_offline!r}.")

    def load(source: Any, **options: Any) -> Dataset:
        __tracebackhide__ = True
        try:
            return load_dataset(source, **options)
        except UnreachableError as error:
            reason = f"The data is not in rlhub's cache, and cannot be fetched. {error}"
        if when_offline == "fail":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)

    return load


@pytest.fixture(scope="session")
def rlhub_fake(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Dataset]:
    """`rlhub_fake("bigfish-1M_E", episodes=3)` is seeded random data in that dataset's schema. It needs no network."""
    from rlhub.loading.synthetic import fake_dataset

    def make(id: str, **options: Any) -> Dataset:
        return fake_dataset(id, tmp_path_factory.mktemp("rlhub-fake") / "store", **options)

    return make
