import pytest

import rlhub

from support.streams import framed_episode, served


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("RLHUB_STREAM_WAIT", "0")


@pytest.fixture(scope="session")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("framed")
    return rlhub.from_episodes([framed_episode(n, 40) for n in range(6)], folder / "made").save(folder / "store")


@pytest.fixture
def address(server, local):
    return served(server, local.path)


@pytest.fixture
def streamed(address):
    return rlhub.load_dataset(address, stream=True)
