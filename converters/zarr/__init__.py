"""Zarr replay buffers, as in Diffusion Policy and UMI: flat arrays under `data`, and `meta/episode_ends`.

rlhub's own exchange form goes by the same format name.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from rlhub.core.episode import OBSERVATION, Block, extra_leaves, row_leaves, step_leaves, take
from rlhub.core.format import Conversion, Format
from rlhub.core.guesses import setting, with_option
from rlhub.core.source import Source
from rlhub.core.trees import Array, Leaves, nest
from rlhub.errors import FormatError, unknown_choice

from .._common.layouts import read_json, roots, roots_in
from .._common.zips import is_zip
from .files import ARRAY_FILES, open_files

_BLOCK_BYTES = 2 << 20
_MARKERS = [f"meta/episode_ends/{name}" for name in ARRAY_FILES]


def _exchange_attributes(source: Source) -> dict[str, Any] | None:
    root = read_json(source, "zarr.json") if source.has("zarr.json") else None
    match root:
        case {"attributes": {"rlhub": dict(attributes)}}:
            return attributes
    return None


def _detect(source: Source) -> bool:
    if not is_zip(source):
        return _exchange_attributes(source) is not None or bool(roots(source, _MARKERS))
    with open_files(source) as files:
        return bool(roots_in(files.names, _MARKERS))


def _read(source: Source, conversion: Conversion) -> Iterator[Block]:
    if (attributes := _exchange_attributes(source)) is not None:
        from .rlhub_export import read_exchange

        return read_exchange(source, attributes, conversion)
    return _read_buffer(source, conversion)


def _read_buffer(source: Source, conversion: Conversion) -> Iterator[Block]:
    # These import zarr, which detection does not need.
    from .cameras import Cameras
    from .replay_buffer import Store

    with open_files(source) as files, TemporaryDirectory(dir=conversion.scratch) as scratch:
        stores = {root: (root.rstrip("/") or source.name) for root in roots_in(files.names, _MARKERS)}
        root = _chosen(stores, source, conversion)
        store = Store(files, root, conversion, is_zipped=not source.is_folder)
        ends = store.episode_ends()
        metadata = store.episode_metadata(len(ends))
        conversion.expected_steps = int(ends.max(initial=0))
        fields = store.fields(ends, Cameras(files, root, conversion, Path(scratch)))
        has_finals = _ends_in_finals(stores[root], conversion)
        bounds = np.concatenate([[0], ends])

        def block(episodes: range) -> Block:
            leaves = {key: field.rows(bounds[episodes.start], bounds[episodes.stop]) for key, field in fields.items()}
            rows = np.diff(bounds[episodes.start : episodes.stop + 1])
            own_metadata = take(metadata, slice(episodes.start, episodes.stop))
            made = _block(leaves, rows, has_finals, conversion)
            return replace(made, facts=own_metadata, name=f"episode {episodes.start}")

        for run in _runs(bounds, sum(field.row_bytes for field in fields.values()), conversion):
            if len(run) > 1:
                with suppress(FormatError):  # Read one by one below, the bad episode is named.
                    yield block(run)
                    continue
            for number in run:
                with conversion.episode(f"{source.label(root.rstrip('/'))}, episode {number}"):
                    yield block(range(number, number + 1))


def _ends_in_finals(name: str, conversion: Conversion) -> bool:
    """Whether each episode's last row is only an observation. Nothing in a store says so."""
    if (last_row := setting(conversion, "last_row", ("final", "step"))) == "final":
        conversion.note("Each last row is the final observation. Its action was never executed.")
        return True
    conversion.note("The store has no observation after the last action, so each final one is unknown.")
    if last_row is None and "multimodal_push_seed" in name:
        conversion.warn(
            f"Each last row was read as a step. Confirm that with {with_option('last_row', 'step')}. If this is "
            f"Diffusion Policy's block pushing, it is the final observation: pass {with_option('last_row', 'final')}."
        )
    return False


def _runs(bounds: Array, row_bytes: int, conversion: Conversion) -> Iterator[range]:
    """Episodes to read together. Short ones cost far more one by one; with a limit, none may be read ahead."""
    rows = 0 if conversion.is_limited else _BLOCK_BYTES // max(1, row_bytes)
    start = 0
    while start < len(bounds) - 1:
        stop = max(start + 1, int(np.searchsorted(bounds, bounds[start] + rows, side="right")) - 1)
        yield range(start, stop)
        start = stop


def _chosen(stores: dict[str, str], source: Source, conversion: Conversion) -> str:
    """The root of the one store, or of the one that `split` names."""
    if not stores:
        raise FormatError("it has no array meta/episode_ends. Check that the copy has its hidden .zarray files")
    paths = {root: re.sub(r"(\.zarr)?(\.zip)?$", "", path) for root, path in stores.items()}
    names = {path.rpartition("/")[2]: root for root, path in paths.items()}
    if len(names) < len(paths):
        names = {path: root for root, path in paths.items()}
    wanted = conversion.options.get("split")
    if wanted is None and len(names) > 1:
        raise FormatError(f"{source.name} holds {len(names)} stores ({', '.join(names)}). Choose one with split=.")
    if wanted is not None and wanted not in names:
        raise unknown_choice("store", wanted, names)
    return names[wanted or next(iter(names))]


def _block(leaves: Leaves, rows: Array, has_finals: bool, conversion: Conversion) -> Block:
    """Episodes of these numbers of rows. With `has_finals`, each one's last row is only an observation."""
    lengths = rows - 1 if has_finals else rows
    if (lengths < 1).any():
        raise FormatError("it has no steps")
    fields = nest(leaves)
    observations = row_leaves(fields.get("observation"), OBSERVATION)
    if not observations:
        raise FormatError('no array was taken as an observation. Name one with map={"observation": ...}')
    steps = step_leaves(*map(fields.get, ("action", "reward", "terminated", "truncated")))
    steps |= extra_leaves(fields.get("info"), conversion.warn)
    last_rows = np.cumsum(rows) - 1
    kept = np.delete(np.arange(rows.sum()), last_rows) if has_finals else slice(None)
    return Block(
        lengths=lengths,
        observations=take(observations, kept),
        finals=take(observations, last_rows),
        final_known=np.full(len(rows), has_finals),
        steps=take(steps, kept),
        facts={},
    )


FORMAT = Format(
    name="zarr",
    version=2,
    detect=_detect,
    read=_read,
    options=("split", "map", "missing_chunks", "last_row", "cameras"),
)
