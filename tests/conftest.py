import os
import socket
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import rlhub
from rlhub.cli import main
from rlhub.core.spec import Origin
from rlhub.fetch.http import PAUSES
from rlhub.loading.registry import listed_spec

from support.hub import Hub
from support.server import Server
from support.skipping import skip_unless_forbidden

SAMPLES = Path(os.environ.get("RLHUB_SAMPLES", Path(__file__).parents[2] / "shared" / "samples"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests run side by side, and more threads each would only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The Hub's client reads these once, on import. The loopback Hub takes uploads through Git LFS, and with telemetry
# the client would ask the real one a question of its own.
os.environ["HF_HUB_DISABLE_XET"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_TOKEN_PATH"] = os.devnull  # It would renew a developer's own token at the real Hub.

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """An empty cache, and no way to a real host, for this process and for those that it starts."""
    monkeypatch.setenv("RLHUB_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("RLHUB_MIRROR", str(tmp_path / "empty-mirror"))
    monkeypatch.setenv("RLHUB_SKIP_SPACE_CHECK", "1")  # Small stand-ins are served for ids of many gigabytes.
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    for name in ("RLHUB_OFFLINE", "HF_TOKEN", "HF_ENDPOINT", "RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("rlhub.fetch.http.PAUSES", (0.0, 0.0, 0.0))
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host not in (None, "127.0.0.1", "localhost", "::1"):
            pytest.fail(f"a test tried to reach {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


@pytest.fixture
def mujoco(tmp_path, monkeypatch):
    """MuJoCo writes its warnings to a file in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def built_in(tmp_path_factory):
    """A cache with the dataset that most pages use, which takes seconds to record."""
    home = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as settings:
        settings.setenv("RLHUB_HOME", str(home))
        rlhub.load_dataset("pendulum-mixed")
    return home


@pytest.fixture
def cli():
    """Runs the command line in this process, and checks whether it failed."""

    def run(*words, fails=False):
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result

    return run


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def mirror(server, monkeypatch):
    """A server that stands in for every host: `mirror.add(url, data)`."""
    monkeypatch.setenv("RLHUB_MIRROR", server.url)
    return server


@pytest.fixture
def unpinned(monkeypatch):
    """Lets a mirror serve a made-up file for an id whose real one has a pinned size and digest."""

    def without_pins(name):
        spec = listed_spec(name)
        return spec and replace(spec, origins=tuple(Origin(url) for url in spec.urls))

    monkeypatch.setattr("rlhub.loading.registry.listed_spec", without_pins)


@pytest.fixture
def hub(monkeypatch):
    """A server that the real Hub client talks to: `hub.add_repository(name, files)`."""
    monkeypatch.delenv("RLHUB_MIRROR")
    with Hub() as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        yield running


@pytest.fixture
def s3(monkeypatch, tmp_path):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.delenv("RLHUB_MIRROR")
    monkeypatch.setattr("rlhub.fetch.ranges._buckets", {})  # Their clients keep an earlier server's address.
    settings = {
        "ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": str(tmp_path / "none"),
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    client = boto3.client("s3")
    client.create_bucket(Bucket="lab")
    yield client
    server.stop()


@pytest.fixture
def gs(monkeypatch):
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem

    class InMemory(MemoryFileSystem):
        protocol = "gs"

        def info(self, path, **options):
            facts = super().info(path, **options)
            return facts | {"generation": facts.get("created")}

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

    monkeypatch.delenv("RLHUB_MIRROR")
    monkeypatch.setitem(sys.modules, "gcsfs", fsspec)
    monkeypatch.setattr(fsspec, "filesystem", lambda protocol, **_: InMemory())
    InMemory.store, InMemory.pseudo_dirs = {}, [""]
    return InMemory


@pytest.fixture
def naps(monkeypatch):
    """The real pauses between retries, of which none is slept: `sum(naps)` is the time that has passed."""
    slept = []
    monkeypatch.setattr("rlhub.fetch.http.PAUSES", PAUSES)
    monkeypatch.setattr("rlhub.fetch.http.time", SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept)))
    return slept


@pytest.fixture
def samples():
    """The folder of real files. They are other people's, and not in this repository."""
    if not SAMPLES.is_dir():
        skip_unless_forbidden("the sample files are absent; RLHUB_SAMPLES names their folder")
    return SAMPLES


@pytest.fixture
def learning(samples):
    """Beside the samples: PushT's demonstrations, and cuts of D4RL's files that keep their policies."""
    if not (folder := samples.parent / "learning").is_dir():
        skip_unless_forbidden(f"the files for learning are absent from {folder}")
    return folder


@pytest.fixture
def procgen():
    from rlhub.dataset.simulators.procgen import make_pool

    try:
        make_pool("BigfishEasy-v0", {}, size=1, seed=0)
    except ImportError as error:
        skip_unless_forbidden(str(error))


@pytest.fixture(autouse=True)
def fuzz_seeds(monkeypatch):
    """For scripts/fuzz.py: keep each small local source that a test converts."""
    if folder := os.environ.get("RLHUB_FUZZ_SEEDS"):
        monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
        from fuzz_targets import keeping_seeds

        monkeypatch.setattr("rlhub.loading.load.fill", keeping_seeds(Path(folder), but_not=SAMPLES))
