"""What particular simulators need in an `environment` entry. Unlike their own modules, this imports none of them."""

import re
from typing import Any

from rlhub.core import spaces
from rlhub.core.episode import OBSERVATION
from rlhub.core.spec import PUSHT, Environment, procgen_environment
from rlhub.core.trees import dotted

SCORED_BY_BEST_REWARD = (PUSHT.id,)
"""PushT's reward is the goal's coverage, and a solved episode ends. So its return would favour slow policies."""

_OGBENCH_ID = re.compile(
    r"(visual-)?((point|ant|humanoid)maze-(medium|large|giant|teleport)|antsoccer-(arena|medium)|scene|puzzle-\dx\d"
    r"|cube-(single|double|triple|quadruple)|powderworld-(easy|medium|hard))(-singletask(-task[1-5])?)?-v0"
)


def entry_for_id(name: str) -> Environment:
    if name == PUSHT.id:
        return PUSHT
    if _OGBENCH_ID.fullmatch(name):
        return Environment(id=name, library="ogbench")
    game = re.fullmatch(r"([A-Z][a-z]+)Easy-v0", name)
    return procgen_environment(game[1]) if game else Environment(id=name)


def settings_to_show(library: str | None, space: spaces.Space) -> dict[str, Any]:
    """The settings with which a library gives this observation space. Each publisher of PushT has fields of its own."""
    if library == "dm_control" and len(shape := spaces.shape_of(space)) == 3:
        return {"frame_shape": list(shape)}
    if library == PUSHT.library:
        leaves = spaces.leaf_spaces(space, OBSERVATION)
        return {"fields": {dotted(key): spaces.shape_of(leaf) for key, leaf in leaves.items()}}
    return {}
