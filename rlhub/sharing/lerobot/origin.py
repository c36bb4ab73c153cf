"""What data that came from LeRobot still says of it, in the description and the notes that its converter wrote."""

import ast
import re
from typing import Any

import numpy as np

from rlhub.core.trees import Array
from rlhub.dataset.view import View

_HIGHEST_DEPTH_CODE = 4095


def robot_type(view: View) -> str | None:
    stated = re.fullmatch(r"A LeRobot \S+ dataset of the robot (.+), labelled as .*", view.about["description"] or "")
    return stated[1] if stated else None


def _noted(view: View, name: str, pattern: str) -> set[str]:
    """What the notes say of a feature. A mix may have several answers."""
    feature = rf"(?:observation\.)?{re.escape(name.removeprefix('observation.'))}"
    return {found[1] for note in view.about["notes"] if (found := re.fullmatch(f"{feature} {pattern}", note))}


def depth_unit(view: View, name: str) -> str | None:
    """The unit of a feature's depth images."""
    units = _noted(view, name, r"holds depths in (m|mm)\.")
    return units.pop() if len(units) == 1 else None


def depth_scales(view: View, name: str) -> set[str]:
    """Each scale that a feature's depth codes were said to have. There is none for any other feature."""
    return _noted(view, name, r"holds quantised depth codes, not metres \((.*)\)\.")


def depth_settings(view: View, name: str) -> dict[str, Any] | None:
    """The entries of `info.json` that turn a depth video's codes into lengths, if all of it has the same."""
    if len(scales := depth_scales(view, name)) != 1:
        return None
    pairs = re.findall(r"(\w+)=(True|False|-?\d+(?:\.\d+)?(?:e[-+]\d+)?)(?:, |$)", scales.pop())
    return {f"video.{setting}": ast.literal_eval(value) for setting, value in pairs} if len(pairs) == 4 else None


def millimetres(codes: Array, settings: dict[str, Any]) -> Array:
    """The lengths that LeRobot makes of a depth video's codes."""
    low, high, shift = (settings[f"video.{name}"] for name in ("depth_min", "depth_max", "shift"))
    share = codes / _HIGHEST_DEPTH_CODE
    if settings["video.use_log"]:
        return np.asarray(1000 * ((low + shift) * ((high + shift) / (low + shift)) ** share - shift))
    return np.asarray(1000 * (low + share * (high - low)))
