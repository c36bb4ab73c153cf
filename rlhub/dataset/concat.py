"""Several views as one, and the checks that they describe the same kind of data."""

import warnings
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import ACTION, FINAL_INFO, INFO, REWARD
from rlhub.core.spaces import Space
from rlhub.core.trees import Key, dotted
from rlhub.dataset.alignment import aligned, check_frame_rates, leaf_spaces_of, only_count
from rlhub.dataset.columns import Column, Columns, joined
from rlhub.dataset.view import View
from rlhub.errors import DataWarning, UsageError
from rlhub.store.manifest import About, digest_of


def concatenated(views: Sequence[View], *, warns: bool = True) -> View:
    if len(views) == 1:
        return views[0]
    views = all_aligned(views)
    return View(
        lengths=np.concatenate([view.lengths for view in views]),
        final_known=np.concatenate([view.final_known for view in views]),
        columns=_shared([view.columns for view in views], warns=warns),
        episode_columns=_shared([view.episode_columns for view in views], warns=warns),
        about=_about([view.about for view in views]),
        digest=digest_of(["concat", [view.digest for view in views]]),
    )


def all_aligned(views: Sequence[View]) -> list[View]:
    """The views with the first one's order of dimensions and numbers for categories. New words get the next numbers."""
    result, wanted, rate = [views[0]], leaf_spaces_of(views[0].about), views[0].about.get("fps")
    for number, given in enumerate(views[1:], 1):
        subject, other = f"dataset {number}", "the first" if number == 1 else "those before it"
        result.append(view := aligned(given, wanted, subject, other))
        for key, space in leaf_spaces_of(view.about).items():
            if space.get("labels") or (only_count(wanted.get(key, {}).get("names") or ()) and space.get("names")):
                wanted[key] = space
        check_frame_rates(view.about.get("fps"), rate, subject, other)
        rate = rate or view.about.get("fps")
    return result


def _kind(key: Key, column: Column | None) -> str:
    if column is None:
        return "absent"
    # Rewards are floats of any width, and the wider one holds the other exactly.
    dtype = "float" if key == REWARD else "text" if column.dtype.hasobject else column.dtype.name
    return f"{dtype} of shape {column.row_shape}"


def _shared(tables: list[Columns], *, warns: bool) -> Columns:
    matching, dropped = {}, []
    for key in {key: None for table in tables for key in table}:
        kinds = [_kind(key, table.get(key)) for table in tables]
        odd = next((number for number, kind in enumerate(kinds) if kind != kinds[0]), None)
        if odd is None:
            matching[key] = [table[key] for table in tables]
        elif key[:1] not in (INFO, FINAL_INFO):
            raise UsageError(
                f"The datasets differ in {dotted(key)}: it is {kinds[0]} in the first and {kinds[odd]} in "
                f"dataset {odd}. Load them with keys= so that they have the same fields."
            )
        elif key[:1] == INFO and key != (*INFO, "source_episode"):
            dropped.append(dotted(key))
    if dropped and warns:
        warnings.warn(f"Left out {', '.join(dropped)}: not alike in all datasets.", DataWarning, stacklevel=4)
    return joined(matching)


def _about(parts: list[About]) -> About:
    """The description of a concatenation: what all parts agree on. Licences and citations add up."""

    def distinct(name: str) -> list[Any]:
        return list({digest_of(part.get(name)): part.get(name) for part in parts}.values())

    about = {name: found[0] if len(found := distinct(name)) == 1 else None for name in parts[0] if name != "provenance"}
    for name in ("licence", "citation"):
        about[name] = _added_up([text or "unknown" for text in distinct(name)]) if any(distinct(name)) else None
    about["notes"] = list(dict.fromkeys(text for part in parts for text in part["notes"]))
    about["skipped_episodes"] = list(dict.fromkeys(text for part in parts for text in part["skipped_episodes"]))
    about["observation_space"] = _covering(distinct("observation_space"), is_action=False)
    about["action_space"] = _covering(distinct("action_space"), is_action=True)
    # A flat list, so that joining one more in a loop does not nest it.
    origins = (part["provenance"].get("concatenation_of", [part["provenance"]]) for part in parts)
    about["provenance"] = {"concatenation_of": [origin for several in origins for origin in several]}
    return cast(About, about)


def _added_up(texts: list[str]) -> str:
    whole = texts[0]
    for text in texts[1:]:
        whole += "" if f"; {text}; " in f"; {whole}; " else f"; {text}"
    return whole


def _choices(space: Space) -> str:
    """The first value and the number of values of a discrete or multi-discrete space, in a form that compares."""
    return repr((space.get("start") or 0, space.get("n") or space["nvec"]))


def _covering(found: list[Any], *, is_action: bool) -> Space | None:
    """One space that holds all of these."""
    first: Space | None = found[0]
    if first is None or len(found) == 1:
        return first
    if first["type"] in ("Dict", "Tuple"):
        names = dict.fromkeys(key[0] for key in spaces.leaf_spaces(first, ()))
        members = {n: _covering([spaces.member(s, n) for s in found], is_action=is_action) for n in names}
        return spaces.group({name: member for name, member in members.items() if member}, first)
    if first.get("labels"):  # Each part has the words of those before it.
        return max(found, key=lambda space: space["n"])  # type: ignore[no-any-return]
    kinds = {space["type"] for space in found}
    declared = {_choices(space) for space in found if {"n", "nvec"} & space.keys() and not space.get("inferred")}
    if is_action and (len(kinds) > 1 or len(declared) > 1):
        listed = " and ".join(map(spaces.summary, found))
        raise UsageError(f"The datasets differ in {dotted(ACTION)}: their spaces are {listed}.")
    if kinds == {"Discrete"}:
        start = min(space["start"] for space in found)
        covering = spaces.discrete(max(space["start"] + space["n"] for space in found) - start, start=start)
        return covering if declared else {**covering, "inferred": True}
    if kinds == {"Box"}:
        lows, highs = zip(*map(spaces.bounds, found), strict=True)
        box = spaces.box(first["shape"], first["dtype"], low=np.min(lows, 0), high=np.max(highs, 0))
        listings = [space["names"] for space in found if space.get("names")]
        box |= {"times": first["times"]} if "times" in first else {}
        return box | {"names": min(listings, key=only_count)} if listings else box
    if kinds == {"Text"} and any(space != first for space in found):
        # No one part's limits hold for all.
        return {name: first[name] for name in ("type", "shape", "names") if name in first}
    if kinds == {"MultiDiscrete"}:
        starts = np.array([np.broadcast_to(space.get("start", 0), first["shape"]) for space in found])
        start, end = starts.min(0), (starts + [space["nvec"] for space in found]).max(0)
        return first | {"nvec": (end - start).tolist()} | ({"start": start.tolist()} if starts.any() else {})
    return next((space for space in found if space["type"] == "Box"), first)
