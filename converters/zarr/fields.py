"""Which field each array of a Zarr replay buffer becomes."""

import re

from rlhub.core.episode import ACTION, INFO, OBSERVATION, REWARD, TERMINATED, TRUNCATED
from rlhub.core.format import Conversion
from rlhub.core.trees import Key, covers, dotted
from rlhub.errors import UsageError, unknown_choice

_USUAL_NAMES = {
    ACTION: ("action", "actions"),
    REWARD: ("reward", "rewards"),
    TERMINATED: ("terminated", "terminations", "terminal", "terminals", "done", "dones"),
    TRUNCATED: ("truncated", "truncations", "timeout", "timeouts"),
}
_OBSERVATION_NAMES = ("obs", "observation", "observations")
# What a policy cannot have seen when it acted.
_EXTRA = re.compile(
    r"timestamps?|stage|step_idx|(is_)?success|infos?/.*|next[_/].*|(.*_)?actions?(_.*)?|.*_demo_\w+_pose"
)


def field_keys(names: list[str], conversion: Conversion) -> dict[str, Key]:
    """The field of each array. The store itself does not say which are observations."""
    roles = {dotted(key): key for key in (OBSERVATION, *_USUAL_NAMES)}
    chosen: dict[Key, list[str]] = {}
    for role, given in conversion.options.get("map", {}).items():
        if role not in roles:
            raise unknown_choice("field in map", role, roles)
        chosen[roles[role]] = given.split(",") if isinstance(given, str) else list(given or ())

    def members(group: str) -> list[str]:
        return [name for name in names if covers(group.replace("/", "."), tuple(name.split("/")))]

    named = [group for groups in chosen.values() for group in groups]
    for group in named:
        if not members(group):
            raise unknown_choice("array in map", group, names)
    taken = [name for group in named for name in members(group)]
    if len(set(taken)) < len(taken):
        raise UsageError("map names one array twice. Give each array to one field.")
    for key, usual in _USUAL_NAMES.items():
        chosen.setdefault(key, [group for group in usual if set(members(group)).difference(taken)][:1])
        taken += [name for group in chosen[key] for name in members(group)]
    if OBSERVATION not in chosen:
        rest = [name for name in names if name not in taken and not _EXTRA.fullmatch(name)]
        chosen[OBSERVATION] = list(dict.fromkeys(name.partition("/")[0] for name in rest))
        conversion.note(f"These arrays were taken as the observation: {', '.join(chosen[OBSERVATION])}.")

    keys = {name: INFO + tuple(re.sub("^infos?/", "", name).split("/")) for name in names}
    for key, groups in chosen.items():
        # A lone array is the field itself. An observation keeps its name, unless that only says what it is.
        is_whole = len(groups) == 1 and (key != OBSERVATION or groups[0] in _OBSERVATION_NAMES)
        dropped = groups[0].count("/") + 1 if is_whole else 0
        keys |= {name: key + tuple(name.split("/")[dropped:]) for group in groups for name in members(group)}
    if not chosen[ACTION]:
        conversion.note("The store has no action, and none was made up. Name the arrays of one with map=.")
    return keys
