"""Dopamine's replay buffer checkpoints, the original files of the Atari DQN replay data."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from rlhub.core.episode import Episode, as_flags
from rlhub.core.format import Conversion, Format
from rlhub.core.source import LocalSource, Source
from rlhub.core.threads import read_ahead
from rlhub.core.trees import Array
from rlhub.errors import FormatError

from .._common.atari import atari_endings
from .._common.decompress import ChunkReader
from .._common.episode_files import chosen_numbers
from .ring import STORE, Checkpoint, Dump, dumps

_FILE = re.compile(r"(?P<folder>.*/|)(?P<part>[^/]+)_ckpt\.(?P<number>\d+)\.gz")
_ATARI_FRAME = (84, 84)


class _Piece(NamedTuple):
    """Consecutive rows of one episode, from one checkpoint."""

    dump: Dump
    rows: dict[str, Array]


def _detect(source: Source) -> bool:
    names = source.listing() if source.is_folder else [source.name]
    return any(match["part"].startswith(STORE) for match in filter(None, map(_FILE.fullmatch, names)))


def _checkpoints(source: Source, conversion: Conversion) -> list[Checkpoint]:
    own = None if source.is_folder else _FILE.fullmatch(source.name)
    if own and (path := source.beside(source.name)):  # One file stands for its checkpoint.
        source = LocalSource(path.parent)
        names = [file.name for file in path.parent.glob(f"*_ckpt.{own['number']}.gz")]
    else:
        names = source.names()
    files = list(filter(None, map(_FILE.fullmatch, names)))
    folders = sorted({file["folder"] for file in files if file["part"].startswith(STORE)})
    if not folders:
        raise FormatError(f"{source.name} is not a folder with files like {STORE}action_ckpt.0.gz. Give that folder.")
    if len(folders) > 1:
        raise FormatError(f"{source.name} holds several runs ({', '.join(folders[:8])}). Give the folder of one.")
    parts: dict[int, set[str]] = {}
    for file in files:
        if file["folder"] == folders[0]:
            parts.setdefault(int(file["number"]), set()).add(file["part"])
    stored = [number for number, found in parts.items() if any(part.startswith(STORE) for part in found)]
    numbers = chosen_numbers("checkpoints", stored, conversion)
    return [Checkpoint(source, folders[0], number, frozenset(parts[number])) for number in numbers]


def _pieces(dump: Dump) -> Iterator[tuple[_Piece, bool]]:
    """A dump's rows, cut after each episode's end, with whether the piece has one."""
    ring_rows = np.arange(dump.span.start, dump.span.stop) % dump.capacity
    with closing(
        ChunkReader(dump.observations(), "the frames", lambda frames, _: read_ahead(frames, depth=16))
    ) as stream:
        for rows in np.split(ring_rows, np.flatnonzero(dump.ends[ring_rows]) + 1):
            if len(rows):
                frames = np.frombuffer(stream.read(len(rows) * dump.row_bytes), dump.dtype)
                columns = {name: values[rows] for name, values in dump.columns.items()}
                columns["observation"] = frames.reshape(len(rows), *dump.row_shape)
                yield _Piece(dump, columns), bool(dump.ends[rows[-1]])
        stream.skip(-1)


def _runs_of_rows(source: Source, conversion: Conversion) -> Iterator[tuple[list[_Piece], bool, bool]]:
    """Each episode's pieces, padding included, and whether its start and its end are among them."""
    pieces: list[_Piece] = []
    has_start = False
    found = dumps(_checkpoints(source, conversion), conversion)
    for position, dump in enumerate(conversion.parallel(Dump.with_first_frame, found)):
        if not dump.is_joined:
            if not _is_only_padding(pieces):
                yield pieces, has_start, False
            if position:
                number = dump.checkpoint.number
                conversion.note(f"Checkpoint {number} does not go on from the one before it, so no episode spans both.")
            pieces, has_start = [], dump.starts_the_run
        for piece, has_end in _pieces(dump):
            pieces.append(piece)
            # Under its padding, Dopamine leaves the lap before's entries in episode_end_indices.
            if has_end and not _is_only_padding(pieces):
                yield pieces, has_start, True
                pieces, has_start = [], True
    if not _is_only_padding(pieces):
        yield pieces, has_start, False


def _blank_rows(rows: dict[str, Array], most: int) -> int:
    """How many rows at the start are zero in every array."""
    count = min(most, len(rows["terminal"]))
    return next((row for row in range(count) if any(values[row].any() for values in rows.values())), count)


def _is_only_padding(pieces: list[_Piece]) -> bool:
    most = pieces[0].dump.padding if pieces else 0
    count = sum(len(piece.rows["terminal"]) for piece in pieces)
    return count <= most and sum(_blank_rows(piece.rows, most) for piece in pieces) == count


def _episode(pieces: list[_Piece], has_start: bool, has_end: bool, name: str, conversion: Conversion) -> Episode:
    dump, rows = pieces[0]
    if len(pieces) > 1:
        shared = [key for key in rows if all(key in piece.rows for piece in pieces)]
        rows = {key: np.concatenate([piece.rows[key] for piece in pieces]) for key in shared}
    padding = _blank_rows(rows, dump.padding)
    if has_start and padding < dump.padding:
        raise FormatError(f"it should follow {dump.padding} rows of zeros, but row {padding} of those holds values")
    is_whole = has_end and (has_start or 0 < padding == dump.padding)
    if not is_whole:
        conversion.note("Episodes that the checkpoints hold only in part are kept, with info.is_whole false.")
    rows = {key: values[padding:] for key, values in rows.items()}
    flags = as_flags(rows.pop("terminal"), ("terminal",))
    terminations, truncations = atari_endings(flags, conversion) if dump.row_shape == _ATARI_FRAME else (flags, None)
    return Episode(
        observations=rows.pop("observation"),
        actions=rows.pop("action"),
        rewards=rows.pop("reward"),
        terminations=terminations,
        truncations=truncations,
        infos=rows,
        facts={"checkpoint": dump.checkpoint.number, "is_whole": is_whole},
        name=name,
    )


def _read(source: Source, conversion: Conversion) -> Iterator[Episode]:
    for number, (pieces, has_start, has_end) in enumerate(_runs_of_rows(source, conversion)):
        name = f"checkpoint {pieces[0].dump.checkpoint.number}, episode {number}"
        with conversion.episode(f"{source.name}, {name}"):
            yield _episode(pieces, has_start, has_end, name, conversion)


FORMAT = Format(name="dopamine", version=1, detect=_detect, read=_read, options=("checkpoints",))
