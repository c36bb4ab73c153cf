"""Writing an HDF5 file that may fail.

The HDF5 library does not recover from a failed write: it can crash the process as it closes the file. So it never
sees one. The failure is held back, like Ctrl-C, and raised between two of its calls.
"""

import io
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rlhub.core.trees import Array
from rlhub.sharing.texts import is_utf8


class _PatientFile(io.FileIO):
    """Once a write has failed, it keeps what follows in memory, so that HDF5 reads back what it wrote."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self.error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        if rest:
            self._unwritten.append((self.tell(), bytes(rest)))
            self.seek(len(rest), io.SEEK_CUR)
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        out, start, count = memoryview(buffer).cast("B"), self.tell(), 0
        try:
            count = super().readinto(out) or 0
        except OSError as error:
            self.error = self.error or error
        out[count:] = bytes(len(out) - count)
        for offset, data in self._unwritten:
            low, high = max(start, offset), min(start + len(out), offset + len(data))
            if low < high:
                out[low - start : high - start] = data[low - offset : high - offset]
        return len(out)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0


class Hdf5Writer:
    """`root` is the h5py file. Whoever writes to it calls `check` often, which raises what was held back."""

    def __init__(self, path: Path, held: ExitStack) -> None:
        import h5py

        self._interrupts: list[tuple[Any, ...]] = []
        self._on_interrupt: Any = signal.getsignal(signal.SIGINT)
        if callable(self._on_interrupt) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, lambda *arguments: self._interrupts.append(arguments))
            held.callback(signal.signal, signal.SIGINT, self._on_interrupt)
        self._file = held.enter_context(_PatientFile(path))
        self.root: Any = held.enter_context(h5py.File(self._file, "w", track_order=True))

    def check(self) -> None:
        if self._interrupts:
            self._on_interrupt(*self._interrupts.pop())
        if self._file.error:
            raise self._file.error


@contextmanager
def new_hdf5(path: Path) -> Iterator[Hdf5Writer]:
    with ExitStack() as held:
        writer = Hdf5Writer(path, held)
        yield writer
    writer.check()


def for_hdf5(values: Array) -> Any:
    import h5py

    return values.astype(h5py.string_dtype()) if values.dtype.hasobject else values


def is_hdf5_text(item: Any) -> bool:
    return is_utf8(item) and "\0" not in item


def hdf5_name(name: str) -> str:
    """The nearest name that HDF5 takes. A slash would nest, and a dot alone is the group itself."""
    plain = name.encode(errors="replace").decode().replace("/", "_").replace("\0", "_")
    return plain if plain.strip(".") else f"_{plain}"
