"""A view as a store of its own, or as D4RL's dictionaries."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.episode import ACTION, INFO, NEXT, OBSERVATION, REWARD, Block
from rlhub.core.format import Conversion
from rlhub.core.images import is_image
from rlhub.core.trees import Array, Key, dotted, nest
from rlhub.core.video.packets import video_field
from rlhub.dataset.columns import Column
from rlhub.dataset.gather import Steps, row_bytes, scan
from rlhub.dataset.stats import column_statistics
from rlhub.dataset.view import RETURN, View, whole_store
from rlhub.errors import UsageError, check_flag
from rlhub.store.build import build_store
from rlhub.store.disk import link_or_copy
from rlhub.store.image_encoding import COMPRESSED_V1
from rlhub.store.manifest import Manifest, Provenance
from rlhub.store.packing import PIXEL_LZ
from rlhub.store.reader import BlobLeaf, Leaf, Store, VideoLeaf
from rlhub.store.staging import new_store
from rlhub.store.statistics import STATISTICS, Statistics, is_bulky, write_with_statistics

_BLOCK_BYTES = 16 << 20


def write_view(folder: Path, view: View, provenance: Provenance) -> Manifest:
    """Write a view's episodes, with all that is known about them, into an empty folder."""
    leaves = [leaf for column in view.columns.values() for leaf in column.leaves]
    encodings = {leaf.encoding for leaf in leaves if isinstance(leaf, BlobLeaf) and not leaf.dtype.hasobject}
    images = "compressed" if PIXEL_LZ in encodings else COMPRESSED_V1  # A copy keeps its original's digest.
    conversion = Conversion({"images": images} if encodings and view.frame_keys else {})
    conversion.inherit(view.about)
    return build_store(
        folder,
        blocks_of(view, keeps_video=True),
        conversion,
        label="The view",
        provenance=lambda _: provenance,
        expected_steps=view.size,
        keeps_video=True,
    )


def save_view(view: View, target: Path, *, overwrite: bool) -> None:
    """Publish a view as a store at a place of the user's choosing."""
    with new_store(target, overwrite=overwrite) as folder:
        _write_copy(view, folder)


def write_to_publish(view: View, folder: Path) -> None:
    """Write a store for others to stream. One that exists is taken as it is, but for the view's licence."""
    if view.store is None or view.store.address:
        _write_copy(view, folder)
        return
    manifest = view.store.manifest.copy()
    manifest["licence"] = view.about["licence"]
    for name in manifest["files"].keys() - {STATISTICS}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(view.store.path / name, folder / name)
    write_with_statistics(folder, manifest, _statistics_for_streams(view.store))


def _write_copy(view: View, folder: Path) -> None:
    provenance = view.about["provenance"]
    if view.store is None:
        provenance = {"made_by": "save", "view": view.digest, "view_of": provenance}
    manifest = write_view(folder, view, provenance)
    if statistics := _statistics_for_streams(Store(folder)):
        write_with_statistics(folder, manifest, statistics)


def _statistics_for_streams(store: Store) -> dict[Key, Statistics]:
    """Those of the fields that a stream would not have at hand, and that training may scale. Frames need none."""
    view = whole_store(store)
    return {
        key: column_statistics(view, key)
        for key, column in view.columns.items()
        if column.dtype.kind in "biuf" and not is_image(column.dtype, column.row_shape)
        if isinstance(column.leaves[0], BlobLeaf) or is_bulky(column.dtype, column.row_shape)
    }


def steps_at_once(view: View, keys: Collection[Key]) -> int:
    """How many steps of these columns take a few megabytes. A sample tells how long their texts are."""
    size = row_bytes(view, keys) + 64
    if view.size and (texts := [key for key in keys if view.columns[key].dtype.hasobject]):
        sample = Steps.at(view, np.linspace(0, view.size - 1, min(view.size, 100)).astype(np.int64))
        size += sum(len(item) for key in texts for item in sample.column(key).flat) // len(sample.step)
    return max(1, _BLOCK_BYTES // size)


class _PacketLeaf(Leaf):
    """A video's rows as the packets that stand for them."""

    def __init__(self, video: VideoLeaf) -> None:
        super().__init__(np.empty(0, object))
        self._video = video

    def take(self, rows: Array) -> Array:
        return video_field(self._video.track, self._video.packets(rows))


def _with_packets(view: View) -> View:
    """A camera that is video in only some parts of a mix stays as it is, and so is decoded."""
    columns = dict(view.columns)
    for key, column in view.columns.items():
        leaves = tuple(_PacketLeaf(leaf) for leaf in column.leaves if isinstance(leaf, VideoLeaf))
        if len(leaves) == len(column.leaves):
            columns[key] = Column(leaves, column.layout)
    return replace(view, columns=columns, store=None)


def episode_runs(view: View, steps: int) -> Iterator[Array]:
    """The numbers of all episodes, in runs that have about this many steps."""
    first = 0
    while first < len(view.lengths):
        end = int(np.searchsorted(view.starts, view.starts[first] + steps))
        yield np.arange(first, end)
        first = end


def blocks_of(view: View, *, keeps_video: bool = False) -> Iterator[Block]:
    """A view's episodes, a few at a time. With `keeps_video`, video comes as packets, which only the writer takes."""
    observations = view.keys_under(OBSERVATION)
    rows = steps_at_once(view, view.columns)
    view = _with_packets(view) if keeps_video else view
    for episodes in episode_runs(view, rows):
        lengths = view.lengths[episodes]
        steps = Steps.at(view, view.starts[episodes[0]] + np.arange(lengths.sum()))
        # Where the final observation is unknown, the last step's stands in its place.
        finals = Steps(view, episodes, np.where(view.final_known[episodes], lengths, lengths - 1))
        yield Block(
            lengths=lengths,
            observations={key: steps.column(key) for key in observations},
            finals={key: finals.column(key) for key in observations},
            final_known=view.final_known[episodes],
            steps={key: steps.column(key) for key in view.columns if key[:1] != OBSERVATION},
            facts={key: col.per_episode(episodes) for key, col in view.episode_columns.items() if key != RETURN},
        )


def d4rl_names(view: View, *, transitions: bool) -> dict[Key, Key]:
    """What D4RL calls each batch key."""
    observations = view.keys_under(OBSERVATION)
    names: dict[Key, Key] = {key: ("observations", *key[1:]) for key in observations}
    names |= {key: ("actions", *key[1:]) for key in view.keys_under(ACTION)}
    if transitions or view.final_known.all():
        names |= {NEXT + key: ("next_observations", *key[1:]) for key in observations}
    signals = {"reward": "rewards"} if REWARD in view.columns else {}
    signals |= {"terminated": "terminals"} | ({} if transitions else {"truncated": "timeouts"})
    names |= {(*NEXT, signal): (name,) for signal, name in signals.items()}
    names |= {key: key for key in view.added_keys}
    if not transitions:
        names |= {key: ("/".join(("infos", *key[1:])),) for key in view.keys_under(INFO)}
    return names


def d4rl_dict(view: View, *, transitions: bool) -> dict[str, Any]:
    """Every row, as `get_dataset` gives them, or the rows that can be learnt from, as `qlearning_dataset`."""
    transitions = check_flag("transitions", transitions)
    names, index = d4rl_names(view, transitions=transitions), np.arange(view.size)
    _check_apart(names)
    if transitions:
        index = index[np.concatenate([[], *(s.valid | s.terminated for s in scan(view, []))]).astype(bool)]
    steps = Steps.at(view, index)
    return nest({name: d4rl_values(steps, key) for key, name in names.items()})


def _check_apart(names: dict[Key, Key]) -> None:
    """Refuse two fields that D4RL calls the same, since one would hide the other."""
    owners: dict[str, Key] = {}
    for key, (name, *_) in names.items():
        field = key if key[:1] == INFO else key[: 1 + (key[:1] == NEXT)]
        if (other := owners.setdefault(name, field)) != field:
            is_added = not {other[:1], field[:1]} <= {INFO}
            remedy = "Add the column under another name" if is_added else "Load only one of them, with keys="
            raise UsageError(
                f"to_numpy would call both {dotted(other)} and {dotted(field)} {name!r}. {remedy}, or read ds[:]."
            )


def d4rl_values(steps: Steps, key: Key) -> Array:
    """A key's values in D4RL's shape, where rewards and flags have no axis of their own."""
    return steps.read(key)[:, 0] if key[:1] == NEXT and key[1:2] != OBSERVATION else steps.read(key)
