"""Frames from MuJoCo on a machine without a screen."""

import os
import sys

from rlhub.core.opengl import prepare_for_opengl
from rlhub.dataset.simulators.failures import SimulatorMissingError
from rlhub.errors import import_extra

_PROBE = "<mujoco/>"


def require_renderer(name: str, *, extra: str) -> None:
    """Call this before anything imports MuJoCo, which chooses its OpenGL library only once."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY") and "mujoco" not in sys.modules:
        os.environ.setdefault("MUJOCO_GL", "egl")
    prepare_for_opengl()
    try:
        mujoco = import_extra("mujoco", extra=extra, purpose=name)
        mujoco.Renderer(mujoco.MjModel.from_xml_string(_PROBE), 8, 8).close()
    except ImportError:
        raise
    except Exception as error:  # Each OpenGL library fails in a way of its own.
        raise SimulatorMissingError(
            f"{name} gives frames, and MuJoCo cannot render here ({error!r:.200}). Set MUJOCO_GL=egl before Python "
            "starts. Without a GPU, Debian and Ubuntu also need the packages libegl1 and libgl1-mesa-dri."
        ) from error
