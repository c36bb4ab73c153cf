"""Masses and contacts as MuJoCo 2.0 had them, which is what much of the published data was recorded with."""

from typing import Any

import numpy as np
from packaging.version import Version

from rlhub.core.trees import Array

OLDEST_MUJOCO = Version("3.8")
"""The first in which `compiled_as_in_mujoco_2` gives the right contacts."""

_INERTIA = ("mass", "ipos", "iquat", "inertia")


def _compiled(spec: Any) -> Any:
    """The compiler warns of `settotalmass`, which the cheetahs' files use, so their masses are scaled here."""
    import mujoco

    total, spec = spec.compiler.settotalmass, spec.copy()
    spec.compiler.settotalmass = -1
    model = spec.compile()
    if total > 0:
        mujoco.mj_setTotalmass(model, total)
        mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


def old_inertias(spec: Any) -> dict[str, dict[str, Array]]:
    """Each body's inertia, by its name. A capsule weighed as a cylinder half a radius longer at each end."""
    import mujoco

    spec = spec.copy()
    for geom in spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            geom.type, longer = mujoco.mjtGeom.mjGEOM_CYLINDER, geom.size[0] / 2
            if np.isnan(geom.fromto[0]):
                geom.size[1] += longer
            else:
                axis = geom.fromto[3:] - geom.fromto[:3]
                geom.fromto += np.concatenate([-axis, axis]) * longer / np.linalg.norm(axis)
    model = _compiled(spec)
    bodies = map(model.body, range(model.nbody))
    return {body.name: {field: getattr(body, field).copy() for field in _INERTIA} for body in bodies}


def set_inertias(model: Any, data: Any, inertias: dict[str, dict[str, Array]]) -> None:
    import mujoco

    for body in map(model.body, range(model.nbody)):
        for field, values in inertias[body.name].items():
            getattr(body, field)[:] = values
    # These short cuts were compiled from the centres of mass, which have moved.
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_MIDPHASE
    model.geom_sameframe[:] = model.site_sameframe[:] = 0
    mujoco.mj_setConst(model, data)


def compiled_as_in_mujoco_2(spec: Any) -> Any:
    """The model, with three later changes to MuJoCo undone. Each of them alone keeps D4RL's rows from replaying."""
    import mujoco

    for number, body in enumerate(spec.bodies):
        body.name = body.name or f"body {number}"
    model = _compiled(spec)
    if not all(body.explicitinertial for body in spec.bodies if body.joints):
        set_inertias(model, mujoco.MjData(model), old_inertias(spec))
    # A contact had the larger of its two geoms' margins, and today has their sum.
    model.geom_margin /= 2
    # Convex shapes collided through libccd, at one point.
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_NATIVECCD) | int(mujoco.mjtDisableBit.mjDSBL_MULTICCD)
    return model
