"""One checkpoint of Dopamine's ring buffer, and which of its rows are new."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import IO, Any, cast

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.pickles import load_pickle
from rlhub.core.source import Source
from rlhub.core.trees import Array
from rlhub.errors import DamagedFileError, FormatError

from .._common.decompress import ChunkReader, Chunks
from .._common.npy import load_npy, read_header

STORE = "$store$_"
CORE_COLUMNS = ("action", "reward", "terminal")
_USUAL_STACK = 4
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Checkpoint:
    """The files with one number."""

    source: Source
    folder: str
    number: int
    parts: frozenset[str]

    def name(self, part: str) -> str:
        return f"{self.folder}{part}_ckpt.{self.number}.gz"

    def label(self, part: str) -> str:
        return self.source.label(self.name(part))

    def open(self, part: str) -> "closing[ChunkReader]":
        return closing(ChunkReader(self.source.chunks(self.name(part)), self.label(part)))

    def load(self, part: str, *, is_pickle: bool = False) -> Any:
        with self.open(part) as stream:
            data = stream.read()
        try:
            return load_pickle(data) if is_pickle else load_npy(data)
        except FormatError as error:
            raise type(error)(f"{self.label(part)}: {error}") from error


@dataclass(frozen=True, kw_only=True)
class Dump:
    """A checkpoint's small arrays, and the span of the run's rows to take from it."""

    checkpoint: Checkpoint
    columns: dict[str, Array]
    ends: Array
    """For each row of the ring, whether an episode ends there."""
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    padding: int
    """How many rows of zeros precede an episode."""
    span: range
    """Counted from the run's start, so that row n lies at n modulo the capacity."""
    is_joined: bool = False
    """Whether the span goes on exactly where the dump before it stopped."""
    starts_the_run: bool = False
    first_frame: bytes | None = None

    @property
    def capacity(self) -> int:
        return len(self.ends)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def stretches(self) -> list[range]:
        """The span as rows of the ring, oldest first: two stretches where it wraps around."""
        first = self.span.start % self.capacity
        stop = first + len(self.span)
        return [rows for rows in (range(first, min(stop, self.capacity)), range(stop - self.capacity)) if rows]

    def _pass(self, rows: range) -> Chunks:
        """Some rows' observations. The file is read to its end, where gzip has its checksum."""
        with self.checkpoint.open(f"{STORE}observation") as stream:
            read_header(cast(IO[bytes], stream))
            start = stream.tell()
            stream.skip(rows.start * self.row_bytes)
            while piece := stream.read(min(_PIECE_BYTES, max(0, start + rows.stop * self.row_bytes - stream.tell()))):
                yield piece
            stream.skip(-1)
            if stream.tell() != start + self.capacity * self.row_bytes:
                raise DamagedFileError(
                    f"{self.checkpoint.label(f'{STORE}observation')} does not hold the {self.capacity} rows that it "
                    "declares. Get a fresh copy of it."
                )

    def with_first_frame(self) -> "Dump":
        """A logged dump has its oldest row at the file's very end. The pass that finds it can run ahead."""
        stretches = self.stretches()
        if len(stretches) < 2 or len(stretches[0]) > 1:
            return self
        return replace(self, first_frame=b"".join(self._pass(stretches[0])))

    def observations(self) -> Chunks:
        """The bytes of the span's observations, oldest first."""
        for position, rows in enumerate(self.stretches()):
            yield from [self.first_frame] if self.first_frame and not position else self._pass(rows)


def _observation_layout(checkpoint: Checkpoint) -> tuple[tuple[int, ...], np.dtype[Any]]:
    part = f"{STORE}observation"
    with checkpoint.open(part) as stream:
        try:
            shape, is_fortran, dtype = read_header(cast(IO[bytes], stream))
        except DamagedFileError as error:
            raise DamagedFileError(f"{checkpoint.label(part)}: {error}") from error
    if is_fortran or dtype.kind not in "biuf" or not shape or not math.prod(shape):
        raise FormatError(f"{checkpoint.label(part)} should hold rows of numbers, but is {dtype} {shape}")
    return shape, dtype


def _whole_dump(checkpoint: Checkpoint, conversion: Conversion) -> Dump:
    """A dump that spans all that its ring holds."""
    (capacity, *row_shape), dtype = _observation_layout(checkpoint)
    stored = {part.removeprefix(STORE) for part in checkpoint.parts if part.startswith(STORE)} - {"observation"}
    columns = {name: checkpoint.load(STORE + name) for name in sorted(stored.union(CORE_COLUMNS))}
    for name, values in columns.items():
        if values.shape[:1] != (capacity,):
            label = checkpoint.label(STORE + name)
            raise FormatError(f"{label} has the shape {values.shape}, but there are {capacity} observations")

    if "add_count" in checkpoint.parts:
        count = int(checkpoint.load("add_count"))
    else:
        count = capacity - 1
        conversion.warn(
            "Without add_count files, each checkpoint was read on its own as a full dump, less its last row. "
            "That is wrong for the partial dump at the end of a run (number 50 in DQN replay): leave that one out."
        )
    stack = _USUAL_STACK
    if "invalid_range" in checkpoint.parts:  # It ends one stack of frames after the write position.
        stack = (int(checkpoint.load("invalid_range")[-1]) - count) % capacity + 1
    ends = columns["terminal"] != 0
    if "episode_end_indices" in checkpoint.parts:  # Newer versions also end episodes without a flag.
        ends[list(checkpoint.load("episode_end_indices", is_pickle=True))] = True
    return Dump(
        checkpoint=checkpoint,
        columns=columns,
        ends=ends,
        row_shape=tuple(row_shape),
        dtype=dtype,
        padding=stack - 1,
        span=range(max(0, count - capacity), count),
        starts_the_run=count <= capacity and checkpoint.number == 0,
    )


def _is_closing_dump(dump: Dump, before: Dump) -> bool:
    """The dump at the end of training counts from 0 again. Its stale rows show whether `before` is its last lap."""
    count, last = dump.span.stop, dump.capacity - 1
    if count > last or dump.checkpoint.number != before.checkpoint.number + 1 or before.span.stop < last:
        return False
    stale = slice(count if count < last else 0, last)
    return all(dump.columns[name][stale].tobytes() == before.columns[name][stale].tobytes() for name in CORE_COLUMNS)


def _following(dump: Dump, before: Dump) -> Dump:
    """`dump` without the rows that `before` gave."""
    if (dump.capacity, dump.row_shape, dump.dtype) != (before.capacity, before.row_shape, before.dtype):
        label = dump.checkpoint.label(f"{STORE}observation")
        raise FormatError(f"{label} differs in shape or dtype from the checkpoint before it. Load each on its own")
    done = before.span.stop
    if _is_closing_dump(dump, before):
        return replace(dump, span=range(done, done + (dump.span.stop - done) % dump.capacity), is_joined=True)
    is_counted = "add_count" in dump.checkpoint.parts & before.checkpoint.parts
    # An idle run saves the same count twice; a closing dump, whose count is below the capacity, only seems to.
    if is_counted and (done in dump.span or done == dump.span.stop >= dump.capacity):
        return replace(dump, span=range(done, dump.span.stop), is_joined=True)
    return dump


def dumps(checkpoints: Iterable[Checkpoint], conversion: Conversion) -> Iterator[Dump]:
    """Each checkpoint, spanning only rows that no earlier one gave."""
    before = None
    for checkpoint in checkpoints:
        dump = _whole_dump(checkpoint, conversion)
        before = dump if before is None else _following(dump, before)
        yield before
