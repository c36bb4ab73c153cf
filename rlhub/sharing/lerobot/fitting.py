"""What LeRobot cannot hold, or holds differently."""

import numpy as np

from rlhub.core.episode import FINAL_INFO, INFO
from rlhub.dataset.columns import Column
from rlhub.dataset.gather import scan
from rlhub.dataset.view import View
from rlhub.sharing.label import LABEL_FILE
from rlhub.sharing.lerobot.features import Features, is_scalar
from rlhub.sharing.lossy import all_named, described_facts, without, without_anywhere
from rlhub.sharing.texts import failing, is_utf8

_MOST_AXES = 5
_TOLERANCE_SECONDS = 1e-4
"""How far from a row's time LeRobot lets its frame be."""


def _has_no_feature(column: Column) -> bool:
    shape = column.row_shape
    is_odd = column.dtype.kind == "c" or len(shape) > _MOST_AXES or 0 in shape
    return is_odd or (column.dtype.hasobject and not is_scalar(shape))


def fitted(view: View, losses: list[str]) -> View:
    """The view without the fields that LeRobot has no feature for."""
    odd = [("steps", key) for key, column in view.columns.items() if _has_no_feature(column)]
    odd += [("episodes", key) for key, column in view.episode_columns.items() if _has_no_feature(column)]
    reason = f"LeRobot holds no complex numbers, arrays of text, empty arrays or more than {_MOST_AXES} axes."
    view = without_anywhere(view, odd, reason, losses)
    reason = "LeRobot holds no bytes, and no text with half a surrogate pair."
    view = without_anywhere(view, failing(view, is_utf8), reason, losses)
    unsigned = [key for key, column in view.columns.items() if column.dtype == np.uint64]
    large = [key for key in unsigned if any(steps.column(key).max() >= 2**63 for steps in scan(view, [key]))]
    return without(view, large, "LeRobot reads no integer from 2**63 up.", losses)


def note_limits(features: Features, *, has_rate: bool, losses: list[str]) -> None:
    view = features.view
    if not has_rate:
        losses.append("LeRobot needs a frame rate, and the data states none. Its timestamps count steps. Pass fps=30.")
    if wide := [key for key in features.name_of if view.columns[key].dtype == np.float64]:
        losses.append(f"LeRobotDataset rounds float64 to float32 as it reads {all_named(wide)}. The files are exact.")
    times = np.arange(view.lengths.max()) / features.fps
    if features.videos and np.abs(times.astype(np.float32) - times).max() > _TOLERANCE_SECONDS:
        losses.append(
            "Some episodes are so long that LeRobot's float32 timestamps miss their frames. "
            f"Give LeRobotDataset a tolerance_s of {0.25 / features.fps:.2g}."
        )
    if features.displaced:
        losses.append(
            f"LeRobot numbers its rows itself, and sees other values for {all_named(features.displaced)}. "
            "Only rlhub reads the data's own back."
        )
    unseen = ["final observations"] * bool(view.final_known.any())
    unseen += ["infos after the last step"] * any(key[:1] == FINAL_INFO for key in view.episode_columns)
    unseen += ["episode metadata that is an array"] * any(
        key[:1] == INFO and bool(column.row_shape) for key, column in view.episode_columns.items()
    )
    unseen += [words for words in described_facts(view) if words not in ("frame rate (fps)", "dimension names")]
    losses.append(f"LeRobot has no place for the {', '.join(unseen)}. Only rlhub reads that back, by {LABEL_FILE}.")
