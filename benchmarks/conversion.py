"""A Procgen archive from a loopback server to a store, beside TorchRL's loader. Only rlhub flushes and hashes."""

import contextlib
import functools
import http.server
import io
import logging
import lzma
import os
import shutil
import statistics
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from torchrl.data.datasets import GenDGRLExperienceReplay

import rlhub
from benchmarks import data
from benchmarks.harness import Result, seconds
from benchmarks.processes import peak_megabytes
from rlhub.store.cache import size_of

ID, ROUNDS = "bigfish-1M_E", 5

CONVERT = "rlhub.load_dataset(sys.argv[1], max_steps=int(sys.argv[2]))"


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def only_decompress(archive: Path) -> None:
    with lzma.open(archive) as stream:
        while stream.read(1 << 20):
            pass


@contextlib.contextmanager
def mirror_with(archive: Path, folder: Path) -> Iterator[str]:
    """The address of a loopback server that has the archive where the id's first URL says."""
    served = folder / rlhub.list_datasets(ID)[0].urls[0].removeprefix("https://")
    served.parent.mkdir(parents=True)
    shutil.copy(archive, served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def to_store(mirror: str, out: Path, archive: Path, steps: int) -> Iterator[Result]:
    os.environ.update(RLHUB_MIRROR=mirror, RLHUB_SKIP_SPACE_CHECK="1")

    class Peer(GenDGRLExperienceReplay):
        """Told the true length, so that it allocates no more than it fills."""

        BASE_URL = f"{mirror}/dl.fbaipublicfiles.com/DGRL/Procgen/Datasets/Compressed"
        _get_category_len = classmethod(lambda *_: steps)

    def peer() -> None:
        with contextlib.redirect_stderr(io.StringIO()):  # Its progress bar has no switch.
            Peer(ID, batch_size=256, root=out)

    logging.getLogger("torchrl").setLevel(logging.ERROR)
    rivals: dict[str, Callable[[], object]] = {
        "rlhub": lambda: rlhub.load_dataset(ID),
        "TorchRL": peer,
        "floor": lambda: only_decompress(archive),
    }
    times, sizes = {name: [] for name in rivals}, {}
    for _ in range(ROUNDS):
        for name, work in rivals.items():
            shutil.rmtree(out, ignore_errors=True)
            os.sync()
            times[name].append(seconds(work))
            sizes[name] = size_of(out) / 2**20
    ours, theirs, floor = map(statistics.median, times.values())
    yield Result(f"archive to store, {steps:,} bigfish steps", "s", ours, {"TorchRL": theirs}, floor, "3 times TorchRL")
    yield Result(
        "its size on disk", "MiB", sizes["rlhub"], {"TorchRL": sizes["TorchRL"]}, target="at most 51% of TorchRL"
    )


def run(folder: Path) -> Iterator[Result]:
    archive = data.procgen_archive()
    steps = len(rlhub.load_dataset(archive))
    with mirror_with(archive, folder / "served") as mirror:
        yield from to_store(mirror, folder / "cache", archive, steps)
    for part in (steps // 4, steps):
        yield Result(f"peak private memory, converting {part:,} steps", "MB", peak_megabytes(CONVERT, archive, part))
