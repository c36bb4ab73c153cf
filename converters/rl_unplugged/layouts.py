"""RL Unplugged's three layouts of an episode, each told by its keys."""

from typing import Any

import numpy as np

from rlhub.core.episode import OBSERVATION, Episode
from rlhub.core.format import Conversion
from rlhub.core.images import decode_images, encoded_images
from rlhub.core.trees import Array, nest
from rlhub.core.wording import counted
from rlhub.errors import FormatError

from .._common.atari import atari_endings
from .._common.tf_example import Example

_FIRST, _MIDDLE = 0, 1
_CAMERA = (64, 64, 3)
_METADATA = (
    *("checkpoint_idx", "episode_idx", "episode_id", "start_idx", "timestamp"),
    *("episode_return", "clipped_episode_return"),
)


def _rows(example: Example, key: str, count: int) -> Array:
    """A list of numbers as (count, width)."""
    values = example[key]
    if values.dtype.hasobject or len(values) % count:
        found = "byte strings" if values.dtype.hasobject else f"{counted(len(values), 'number')}"
        raise FormatError(f"{key} should have {counted(count, 'row')} of numbers, but has {found}")
    return values.reshape(count, len(values) // count)


def _column(example: Example, key: str, count: int) -> Array:
    if (values := _rows(example, key, count)).size != count:
        raise FormatError(f"{key} should have {counted(count, 'number')}, but has {values.size}")
    return values[:, 0]


def _files(example: Example, key: str, count: int) -> Array:
    if len(files := example[key]) != count or not files.dtype.hasobject:
        raise FormatError(
            f"{key} should have {counted(count, 'image')}, but has {counted(len(files), 'value')} of {files.dtype}"
        )
    return files


def _row_count(example: Example, key: str, *, least: int) -> int:
    if (count := len(example[key])) < least:
        raise FormatError("it has no steps")
    return count


def _atari(example: Example, conversion: Conversion) -> dict[str, Any]:
    steps = _row_count(example, "actions", least=1)
    discounts = _column(example, "discounts", steps)
    terminations, truncations = atari_endings(discounts == 0, conversion)
    return {
        "observations": encoded_images(_files(example, "observations", steps)),
        "actions": _column(example, "actions", steps),
        "rewards": _column(example, "unclipped_rewards", steps),
        "terminations": terminations,
        "truncations": truncations,
        "infos": {"discount": discounts, "clipped_reward": _column(example, "clipped_rewards", steps)},
    }


def _sensor(example: Example, key: str, rows: int) -> Array:
    if not key.endswith("camera"):
        return _rows(example, key, rows)
    pixels = np.frombuffer(b"".join(_files(example, key, rows)), np.uint8)
    if pixels.size != rows * np.prod(_CAMERA):
        raise FormatError(
            f"{key} has {counted(pixels.size, 'byte')}, which are not {counted(rows, 'frame')} of {_CAMERA}"
        )
    return pixels.reshape(rows, *_CAMERA)


def _control(example: Example, conversion: Conversion) -> dict[str, Any]:
    """The control suite and locomotion: one row for each time step of dm_env."""
    rows = _row_count(example, "step_type", least=2)
    step_types = _column(example, "step_type", rows)
    if (odd := np.flatnonzero(step_types[1:-1] != _MIDDLE)).size or step_types[-1] == _FIRST:
        raise FormatError(f"step_type puts a boundary on row {odd[0] + 1 if odd.size else rows - 1} of one record")
    if step_types[0] != _FIRST:
        conversion.warn("Some records start in the middle of an episode. Each is kept as an episode of its own.")
    conversion.note("Rewards and discounts were moved one row back, to the action that earned them.")
    discounts = _column(example, "discount", rows)[1:]
    sensors = {key: tuple(key.split("/")) for key in sorted(example) if key.startswith("observation/")}
    return {
        "observations": nest({path: _sensor(example, key, rows) for key, path in sensors.items()}).get(OBSERVATION[0]),
        "actions": _rows(example, "action", rows)[:-1],
        "rewards": _column(example, "reward", rows)[1:],
        "terminations": discounts == 0,
        "truncations": (step_types[1:] != _MIDDLE) & (discounts != 0),
        "infos": {"discount": discounts},
    }


def _dmlab(example: Example, conversion: Conversion) -> dict[str, Any]:
    rows = _row_count(example, "actions", least=2)
    rewards, last_rewards = (_column(example, key, rows) for key in ("rewards", "observations_reward"))
    conversion.note("Each last row was read as the final observation, and each ending as the level's time limit.")
    if not np.array_equal(rewards[:-1], last_rewards[1:]):
        conversion.warn("Some rewards differ from the last reward that the next observation shows. Both are kept.")
    observations = {"last_action": _rows(example, "observations_action", rows), "last_reward": last_rewards}
    if conversion.wants((*OBSERVATION, "pixels")):
        conversion.note("The PNG files hold their colours as BGR. They were put in RGB order.")
        frames = decode_images(_files(example, "observations_pixels", rows))
        if frames.shape[3:] != (3,):
            raise FormatError(f"observations_pixels should be colour images, but has the shape {frames.shape}")
        observations["pixels"] = frames[..., ::-1]
    extras = {"discount": "discounts", "discounted_reward": "discounted_rewards"}
    return {
        "observations": observations,
        "actions": _column(example, "actions", rows)[:-1],
        "rewards": rewards[:-1],
        "truncations": np.arange(rows - 1) == rows - 2,
        "infos": {name: _column(example, key, rows)[:-1] for name, key in extras.items()},
    }


_LAYOUTS = {"observations": _atari, "step_type": _control, "observations_pixels": _dmlab}


def episode_of(example: Example, name: str, conversion: Conversion) -> Episode:
    layout = next((layout for mark, layout in _LAYOUTS.items() if mark in example), None)
    if layout is None:
        raise FormatError(
            f"its keys ({', '.join(sorted(example))}) are not those of RL Unplugged's whole episodes. "
            "rlhub does not read the editions of shuffled transitions"
        )
    try:
        fields = layout(example, conversion)
    except KeyError as error:
        raise FormatError(f"the record lacks {error}") from error
    metadata = {key: _column(example, key, 1)[0] for key in _METADATA if key in example}
    return Episode(**fields, facts=metadata, name=name)
