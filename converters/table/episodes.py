"""From a table to episodes: which rows are steps and which only final states, and the blocks for the writer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlhub.core.episode import FINAL_INFO, INFO, OBSERVATION, Block, Episode, take
from rlhub.core.flat_rows import Rows, split_episodes
from rlhub.core.format import Conversion
from rlhub.core.guesses import setting, with_map, with_option
from rlhub.core.trees import Array, Key, Leaves, nest
from rlhub.core.wording import counted, listed
from rlhub.errors import FormatError, UsageError

from .._common.field_names import Fields, find_fields, other_names
from .bandit import check_bandit_options, is_bandit, without_boundaries
from .boundaries import find_episodes
from .columns import Table
from .episode_columns import holds_episodes
from .episode_rows import read_episodes
from .fields import ENDINGS, Transitions, read_extra
from .missing import HOW_TO_KEEP, keeps_missing
from .options import SHIFTS
from .parts import Part, Splits, gathered


@dataclass(frozen=True)
class _Steps:
    """For each step, the table's rows that hold its parts."""

    states: Array
    actions: Array
    rewards: Array
    flags: Array
    finals: Array
    """The row of the final state that follows the step, or -1."""
    ends: Array
    """Whether the step is an episode's last."""

    def only(self, kept: Array | slice) -> "_Steps":
        return _Steps(*(rows[kept] for rows in vars(self).values()))


def _fields(table: Table, splits: Splits, label: str, conversion: Conversion) -> Fields:
    # A group of nested fields that is null throughout a batch looks like a column of its own there.
    groups = {name.rpartition("/")[0] for name in table.names}
    names = [name for name in table.names if not (name in groups and table.is_empty(name))]
    mapping = conversion.options.get("map", {})
    if is_bandit(conversion):
        mapping = without_boundaries(names, mapping)
    fields = find_fields(names, mapping)
    if find_fields(names[::-1], mapping) != fields:
        fields = find_fields(splits.in_order(names), mapping)
    if table.names and "observation" not in fields:
        raise FormatError(
            f"No column of {label} has a usual name for an observation, such as obs, state or obs_0. Name the "
            f"columns with {with_map('observation', 'FIRST,SECOND')}, and likewise "
            f"action, reward, done and episode. It has: {listed(table.names)}."
        )
    if not table.rows:
        raise FormatError(f"{label} has no rows of values. Check that it is complete.")
    for field, members in list(fields.items()):
        if field not in ("observation", "action") and all(map(table.is_empty, members)):
            conversion.warn(f"The column {members[0]!r} is empty, and was left out.")
            del fields[field]
    conversion.note("Columns: " + "; ".join(f"{field} is {listed(names, 6)}" for field, names in fields.items()) + ".")
    if absent := [field for field in ("action", "reward") if field not in fields]:
        conversion.warn(
            f"No column has a usual name for the {' or the '.join(absent)}. If there is one, name it with "
            f"{with_map(absent[0], 'COLUMN')}. The others are: {listed(other_names(table.names, fields)) or 'none'}."
        )
    return fields


def read_parts(
    parts: Sequence[Part], chosen: Sequence[Part], label: str, conversion: Conversion
) -> Iterator[Episode | Block]:
    """The episodes in the chosen parts of a table, which `label` names in errors."""
    if is_bandit(conversion):
        check_bandit_options(conversion)
    elif chosen and holds_episodes(chosen[0], conversion):
        yield from read_episodes(parts, chosen, conversion)
        return
    table, splits = gathered(chosen, conversion), Splits(parts, chosen, conversion)
    table.number_classes(splits.labels)
    data = Transitions(table, _fields(table, splits, label, conversion), splits, conversion)
    if is_bandit(conversion):
        steps = _decisions(data, conversion)
    else:
        steps = _steps(data, *find_episodes(data, conversion), conversion)
    steps = _complete(data, steps, conversion)
    if len(steps.ends):
        yield from _blocks(data, steps, conversion)


def _decisions(data: Transitions, conversion: Conversion) -> _Steps:
    """Each row as an episode of one step, in the table's order."""
    conversion.note("Each row is a terminated episode, as bandit=True asked.")
    rows, everywhere = np.arange(data.table.rows), np.ones(data.table.rows, bool)
    data.terminations = everywhere
    return _Steps(rows, rows, rows, rows, finals=np.full_like(rows, -1), ends=everywhere)


def _evident_shift(data: Transitions, rows: Array, ends: Array, conversion: Conversion) -> str:
    """Which values belong to the row before, as the empty cells of every episode's first row show."""
    firsts, lasts = rows[np.roll(ends, 1)], rows[ends]
    if data.following and not data.following.blank[lasts].all():
        return "none"
    if data.blank[firsts].all() and not data.blank[lasts].all() and not data.following:
        shift, field = "actions", "action" if data.action else "reward"
        is_sure = len(firsts) > 1 or not data.reward or bool(data.no_reward[firsts].all())
        is_sure = is_sure and not data.is_paid[firsts].any()
    elif data.reward and data.no_reward[firsts].all() and data.blank[lasts].all():
        shift, field, is_sure = "rewards", "reward", True
    else:
        return "none"
    place = data.table.place(int(firsts[0]), data.fields[field][0])
    options = (
        f"{with_option('shift', shift)} if each {field} belongs to the row above, or {with_option('shift', 'none')}"
    )
    if not is_sure:
        raise FormatError(f"{place} is empty, but the row has a reward. Pass {options} if the value is missing.")
    if len(firsts) == 1:
        conversion.warn(f"{place} is empty, so each {field} was moved to the row above. To settle it, pass {options}.")
    return shift


def _steps(data: Transitions, rows: Array, ends: Array, conversion: Conversion) -> _Steps:
    """Tell the steps from the rows that hold only an episode's first or final state."""
    starts, blank, after = np.roll(ends, 1), data.blank[rows], np.roll(rows, -1)
    shift = setting(conversion, "shift", SHIFTS) or _evident_shift(data, rows, ends, conversion)
    action_on_next_row, reward_on_next_row = shift == "actions", shift != "none"
    final = ends & (blank | reward_on_next_row) & (data.following.blank[rows] if data.following else True)
    if reward_on_next_row and not final[ends].all():
        raise UsageError("Each row has its next observation, so none belongs to the row before. Leave shift out.")
    finals = np.where(np.roll(final, -1) & ~ends, after, -1)
    if data.reward and not reward_on_next_row and (paid := final & data.is_paid[rows]).any():
        conversion.warn(
            f"{data.table.place(int(rows[paid.argmax()]), data.fields['reward'][0])}: a row without an action "
            "is no step, so its reward was left out. If each reward belongs to the row above, pass "
            f"{with_option('shift', 'rewards')}."
        )
    if final.any():
        conversion.note(f"In {counted(int(final.sum()), 'episode')}, the last row holds only the final state.")
    # Flags that stand on the last steps, and on no final state, are in their place already.
    are_in_place = data.flagged[rows[finals >= 0]].any() and not data.flagged[rows[final]].any()
    flags_on_next_row = reward_on_next_row and not are_in_place
    if reward_on_next_row:
        moved = ["actions"] * action_on_next_row + ["rewards"] + ["flags"] * flags_on_next_row
        conversion.note(f"These were moved to the row before, as by {with_option('shift', shift)}: {listed(moved)}.")
    if alone := int((final & starts).sum()):
        conversion.warn(f"Left out {counted(alone, 'episode')} with a state but no step.")
    are_late = action_on_next_row, reward_on_next_row, flags_on_next_row
    actions, rewards, flags = (after if is_late else rows for is_late in are_late)
    return _Steps(rows, actions, rewards, flags, finals, ends | (finals >= 0)).only(~final)


def _complete(data: Transitions, steps: _Steps, conversion: Conversion) -> _Steps:
    """The steps of episodes without an empty cell. The others are an error, unless the user asked to skip them."""
    needs = [("observation", data.observation.gaps, steps.states)]
    needs += [("observation", data.observation.gaps & ~data.observation.blank, steps.finals)]
    if data.following:
        needs += [("next_observation", data.following.gaps, np.where(steps.ends, -1, steps.states))]
        needs += [("next_observation", data.following.gaps & ~data.following.blank, steps.states)]
    needs += [("action", data.action.gaps, steps.actions)] if data.action else []
    needs += [("reward", data.reward.gaps, steps.rewards)] if data.reward else []
    needs += [(field, data.flags[field].gaps, steps.flags) for field in ENDINGS if field in data.flags]
    episode_of = np.cumsum(steps.ends) - steps.ends
    bad: dict[int, tuple[int, str]] = {}
    for field, gaps, rows in needs:
        for step in np.flatnonzero(gaps[rows] & (rows >= 0))[::-1] if gaps.any() else ():
            bad[int(episode_of[step])] = int(rows[step]), field
    for episode, (row, field) in sorted(bad.items()):
        names = data.fields[field]
        name = next((name for name in names if data.table.gaps(name)[row]), names[0])
        problem = f"{data.table.place(row, name)} has no value, but the {field} needs one"
        if not conversion.options.get("skip_bad_episodes") and data.table.is_missing(row, name):
            raise FormatError(
                f"{problem}. That file has none in the whole column. Give every file that column, or name those "
                f"that all have with {with_map(field, 'FIRST,SECOND')}."
            )
        is_settled = conversion.options.get("skip_bad_episodes") or keeps_missing(conversion)
        if field.endswith("observation") and not is_settled:
            problem += f". {HOW_TO_KEEP}"
        with conversion.episode(f"episode {episode}"):
            raise FormatError(problem)
    return steps.only(~np.isin(episode_of, list(bad))) if bad else steps


def _extras(data: Transitions, steps: _Steps, conversion: Conversion) -> tuple[Leaves, Leaves, Leaves]:
    """The other columns, those of them that every final row has too, and the episode's ids."""
    names = [*other_names(data.table.names, data.fields), *data.fields.get("step", ())]
    keys = {re.sub(r"(?i)^infos?[/.](?=.)", "", name).replace("/", "."): name for name in names}
    if len(keys) < len(names):
        keys = {name: name for name in names}
    kept: dict[Key, str] = {
        (key,): n for key, n in keys.items() if conversion.wants((*INFO, key)) and not data.table.is_empty(n)
    }
    infos: Leaves = {key: read_extra(data.table, name, steps.states) for key, name in kept.items()}
    finals = steps.finals[steps.ends]
    has_finals = not data.following and (finals >= 0).all()
    at_end = {key: infos[key] for key, n in kept.items() if has_finals and not data.table.gaps(n)[finals].any()}
    firsts = steps.states[np.roll(steps.ends, 1)]
    return infos, at_end, {(name,): read_extra(data.table, name, firsts) for name in data.fields.get("episode", ())}


def _blocks(data: Transitions, steps: _Steps, conversion: Conversion) -> Iterator[Block]:
    infos, final_infos, metadata = _extras(data, steps, conversion)
    if not data.following and (steps.finals[steps.ends] < 0).any():
        conversion.note("The table has no next observations, so the one after an episode's last row is unknown.")
    pieces = data.observation.pieces(len(steps.ends))
    done = 0
    for block in split_episodes((_rows(data, steps.only(p), infos, metadata) for p in pieces), conversion):
        lasts = steps.only(done + np.cumsum(block.lengths) - 1)
        done += int(block.lengths.sum())
        given = (lasts.finals >= 0) & ~data.observation.blank[lasts.finals]
        known = block.final_known & ~data.following.blank[lasts.states] if data.following else block.final_known
        for key, values in data.observation.leaves.items():
            rows = np.where(given, lasts.finals, lasts.states)[~known]
            block.finals[OBSERVATION + key][~known] = values[rows]
        at_end = {FINAL_INFO + key: values[lasts.finals] for key, values in final_infos.items()}
        yield replace(block, final_known=known | given, facts=block.facts | at_end)


def _rows(data: Transitions, steps: _Steps, infos: Leaves, metadata: Leaves) -> Rows:
    def flags(values: Array | None) -> Array | None:
        """A flag on a final state belongs to the step that led there."""
        return None if values is None else values[steps.flags] | (values[steps.finals] & (steps.finals >= 0))

    return Rows(
        observations=data.observation.at(steps.states),
        next_observations=data.following.at(steps.states) if data.following else None,
        actions=data.action.at(steps.actions) if data.action else None,
        rewards=data.reward.values[steps.rewards] if data.reward else None,
        terminations=flags(data.terminations),
        truncations=flags(data.truncations),
        ends=steps.ends,
        infos=nest(take(infos, steps.states)),
        facts=nest(take(metadata, steps.states)),
    )
