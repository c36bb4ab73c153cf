"""The statistics that LeRobot normalises by: for each position on a feature's last axis, and for a camera's channels.

Cameras' come from a sample of frames, as LeRobot's own do. They are in 0..1, but for depth.
"""

from typing import Any

import numpy as np

from rlhub.core.trees import Array
from rlhub.dataset.gather import Steps, spread_over
from rlhub.dataset.saving import steps_at_once
from rlhub.dataset.stats import column_quantiles, column_statistics
from rlhub.sharing.lerobot.features import Features
from rlhub.sharing.lerobot.origin import depth_settings, millimetres

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_FRAMES, _LEAST_FRAMES_AN_EPISODE, _SIDE = 100, 2, 96


def _of_groups(values: Array) -> dict[str, Array]:
    """For values of shape (groups, rows, width), each statistic of shape (groups, width)."""
    values = values.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        found = {name: getattr(values, name)(axis=1) for name in ("min", "max", "mean", "std")}
        return found | dict(zip(_QUANTILES, np.quantile(values, list(_QUANTILES.values()), axis=1), strict=True))


def _pixels(features: Features, name: str, index: Array) -> Array:
    """Some pixels of the frames at these steps, with a row for each pixel."""
    table, camera = features.table, features.cameras[name]
    stride, most = max(1, max(camera.shape[:2]) // _SIDE), steps_at_once(table, [(name,)])
    pieces = (Steps.at(table, index[start : start + most]).column((name,)) for start in range(0, len(index), most))
    pixels = np.concatenate([camera.pictures(rows)[:, ::stride, ::stride].copy() for rows in pieces])
    pixels = pixels.reshape(-1, camera.shape[2])
    if not camera.is_depth:
        return np.asarray(pixels / 255)
    settings = depth_settings(features.view, name) if name in features.videos else None
    return millimetres(pixels, settings) if settings else pixels


def _numeric(features: Features) -> dict[str, int]:
    """The width of each feature that has statistics."""
    columns = {name: features.table.columns[name,] for name in features.names}
    widths = {name: (column.row_shape or (1,))[-1] for name, column in columns.items() if not column.dtype.hasobject}
    return widths | {name: camera.shape[2] for name, camera in features.cameras.items()}


def episode_statistics(features: Features, episodes: Array) -> dict[str, Array]:
    """The `stats` columns of the episode table, from which LeRobot's tools work out those of a part."""
    table = features.table
    columns: dict[str, Array] = {}
    starts, lengths = table.starts[episodes], table.lengths[episodes]
    frames = max(_LEAST_FRAMES_AN_EPISODE, _FRAMES // len(table.lengths))
    for name, width in _numeric(features).items():
        found: dict[str, Array] = {}
        is_camera = name in features.cameras
        alike = np.arange(len(episodes)) // max(1, _FRAMES // frames) if is_camera else lengths
        for group in np.unique(alike):
            here = alike == group
            if is_camera:
                index = starts[here, None] + (lengths[here, None] * (np.arange(frames) + 0.5) / frames).astype(int)
                values = _pixels(features, name, index.reshape(-1))
            else:
                values = Steps.at(table, (starts[here, None] + np.arange(group)).reshape(-1)).column((name,))
            for kind, figures in _of_groups(values.reshape(here.sum(), -1, width)).items():
                found.setdefault(kind, np.empty((len(episodes), width)))[here] = figures
        columns |= {
            f"stats/{name}/{kind}": rows[..., None, None] if is_camera else rows for kind, rows in found.items()
        }
        columns[f"stats/{name}/count"] = lengths[:, None]
    return columns


def _of_numbers(features: Features, name: str, width: int) -> dict[str, Array]:
    table, key, levels = features.table, (name,), list(_QUANTILES.values())
    exact = {kind: values.reshape(-1, width) for kind, values in column_statistics(table, key).items()}
    mean = exact["mean"].mean(axis=0)
    with np.errstate(invalid="ignore", over="ignore"):
        std = np.sqrt((exact["std"] ** 2 + (exact["mean"] - mean) ** 2).mean(axis=0))
        if len(exact["mean"]) == 1:
            quantiles = column_quantiles(table, key, levels).reshape(-1, width)
        else:
            sample = spread_over(table, [key]).column(key).astype(np.float64)
            quantiles = np.quantile(sample.reshape(-1, width), levels, axis=0)
    found = {"min": exact["min"].min(axis=0), "max": exact["max"].max(axis=0), "mean": mean, "std": std}
    return found | dict(zip(_QUANTILES, quantiles, strict=True))


def whole_statistics(features: Features) -> dict[str, Any]:
    """`meta/stats.json`."""
    size, statistics = features.table.size, {}
    for name, width in _numeric(features).items():
        if name in features.cameras:
            index = np.sort(np.random.default_rng(0).choice(size, min(size, _FRAMES), replace=False))
            found = {
                kind: rows.reshape(-1, 1, 1) for kind, rows in _of_groups(_pixels(features, name, index)[None]).items()
            }
        else:
            found = _of_numbers(features, name, width)
        statistics[name] = {kind: values.tolist() for kind, values in found.items()} | {"count": [size]}
    return statistics
