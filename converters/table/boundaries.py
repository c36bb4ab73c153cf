"""Where a table's episodes end, from the best evidence that it has."""

import numpy as np

from rlhub.core.episode import OBSERVATION
from rlhub.core.flat_rows import Rows
from rlhub.core.format import Conversion
from rlhub.core.goal_flags import READINGS, ends_of_goal_data
from rlhub.core.guesses import setting, with_map, with_option
from rlhub.core.picked_rows import Picked
from rlhub.core.trees import Array, nest
from rlhub.core.wording import counted
from rlhub.errors import FormatError

from .fields import ENDINGS, Transitions
from .late_flags import settle_flags
from .options import SHIFTS
from .order import Order, ordered

_ABOUT_GAPS = (
    f"{with_option('gaps', 'cut')} confirms that, and {with_option('gaps', 'join')} keeps such episodes whole."
)


def find_episodes(data: Transitions, conversion: Conversion) -> tuple[Array, Array]:
    """The table's rows in order, and flags along them on each episode's last."""
    order = ordered(data, conversion)
    settle_flags(data, order, conversion)
    rows, causes = order.rows, order.breaks
    ends = np.logical_or.reduce([np.arange(len(rows)) == len(rows) - 1, *causes.values()])
    if "episode" not in data.fields:
        _check_sequence(data, order)
    if setting(conversion, "terminals", READINGS) == "ends" or "episode" not in data.fields:
        causes = _marked_ends(data, rows, ends, conversion) | causes
    elif "step" not in data.fields:
        # An id that comes back after a flag has been used again, as when runs are appended to one file.
        reused = data.flagged[rows] & (np.diff(rows, append=0) != 1) & ~np.roll(data.blank[rows], -1) & ~ends
        if (reused & np.roll(data.flagged[rows], -1)).sum() * 2 > reused.sum():  # These flags stay set, as at a goal.
            reused[:] = False
        causes = causes | ({"flags after which an id comes back": reused} if reused.any() else {})
    ends = np.logical_or.reduce([ends, *causes.values()])
    _check_ends(data, order, ends, conversion)

    # Next observations show for themselves whether a row follows from the one before.
    if not data.following:
        ends |= _cuts_at_jumps(data, order, order.jumps & ~ends, conversion)
    if "episode" not in data.fields and "time_limit" in conversion.options and not data.blank.any():
        index = np.arange(len(rows))
        episode_start = np.maximum.accumulate(np.where(np.roll(ends, 1), index, 0))
        causes["time_limit"] = (index - episode_start + 1) % conversion.options["time_limit"] == 0
        ends |= causes["time_limit"]
    if causes:
        conversion.note(f"Episode boundaries come from {', and from '.join(causes)}.")
    else:
        conversion.warn(
            "Nothing in the table marks where episodes end, so it is one episode. Name a column with "
            f"{with_map('episode', 'COLUMN')} or {with_map('done', 'COLUMN')}, or give their length with time_limit=. "
            "If each row is a decision of its own, pass bandit=True."
        )
    if (np.diff(rows)[~ends[:-1]] == 1).all():  # Each episode is in one piece, so they keep the file's order.
        return np.arange(len(rows)), ends[np.argsort(rows, kind="stable")]
    if order.is_interleaved:
        conversion.note("The rows of interleaved episodes were grouped.")
    return rows, ends


def _cuts_at_jumps(data: Transitions, order: Order, jumps: Array, conversion: Conversion) -> Array:
    if not jumps.any():
        return jumps
    place = data.table.place(int(order.rows[jumps.argmax() + 1]), data.fields["step"][0])
    places, is_settled = counted(int(jumps.sum()), "place"), "gaps" in conversion.options
    if order.are_jumps_rare or is_settled:
        (conversion.note if is_settled else conversion.warn)(
            f"{place}: steps are missing before this row, and at {places} in all. Episodes were cut there. "
            + _ABOUT_GAPS
        )
        return jumps
    conversion.warn(
        f"{place}: it skips here, and at {places} in all, but may count something else than steps, so episodes were "
        f"kept whole. {with_option('gaps', 'join')} confirms that. If rows are missing, as after a random split, the "
        f"next observations are wrong there, and {with_option('gaps', 'cut')} cuts the episodes."
    )
    return np.zeros_like(jumps)


def _check_ends(data: Transitions, order: Order, ends: Array, conversion: Conversion) -> None:
    """Warn where one kind of evidence ends an episode, or fails to, against what the rest of the table says."""
    if data.following:
        return
    rows, table = order.rows, data.table
    is_marked = data.flagged[rows] | data.blank[rows] | np.roll(data.blank[rows], -1)
    if (odd := order.slips & ~is_marked).any() and "gaps" not in conversion.options:
        conversion.warn(
            f"{table.place(int(rows[odd.argmax() + 1]), data.fields['step'][0])}: it repeats or goes back without "
            f"starting anew, and an episode was cut there. {_ABOUT_GAPS} If the row is a copy, delete it."
        )
    if "episode" not in data.fields or "terminals" in conversion.options:
        return
    inner = data.flagged[rows] & ~ends & ~np.roll(data.flagged[rows] | data.blank[rows], -1)
    if data.truncations is not None and ends.sum() > 1:
        inner &= data.truncations[rows]
    if inner.any() and (ends.sum() == 1 or data.truncations is not None):
        conversion.warn(
            f"{table.place(int(rows[inner.argmax()]), data.fields['episode'][0])}: the episode goes on after an end "
            f"flag. {with_option('terminals', 'ends')} cuts it there, and {with_option('terminals', 'goals')} keeps "
            "it whole."
        )


def _check_sequence(data: Transitions, order: Order) -> None:
    if order.disorder is not None and not data.following:
        raise FormatError(
            f"{data.table.place(order.disorder, data.fields['step'][0])}: steps repeat or go back all the time, as "
            "if episodes were interleaved. Name the column that tells them apart with "
            f"{with_map('episode', 'COLUMN')}, or keep the file's order with {with_map('step', '')}."
        )


def _marked_ends(data: Transitions, rows: Array, known: Array, conversion: Conversion) -> dict[str, Array]:
    """The boundaries of a table without an episode column, by their causes. Some are `known` from its order."""
    causes, blank = {}, data.blank[rows]
    for field, shift in (("start", -1), ("end", 0)):
        if field in data.flags:
            causes[f"the {field} flags in {data.fields[field][0]!r}"] = np.roll(data.flags[field].values[rows], shift)
    if not causes and (names := [repr(data.fields[field][0]) for field in ENDINGS if field in data.flags]):
        causes[f"the flags in {' and '.join(names)}"] = _ending_flags(data, rows, known, conversion)
    if blank[0] and setting(conversion, "shift", SHIFTS) in (None, "actions"):
        causes["rows with only a first state"] = np.roll(blank, -1)
    elif blank.any():
        # A flag may stand on the last step, with the final state after it.
        causes = {cause: (f & ~np.roll(blank, -1)) | (np.roll(f, 1) & blank) for cause, f in causes.items()}
        finals, others = blank & data.no_reward[rows], np.logical_or.reduce([known, *causes.values()])
        # The other ends vouch for these rows. The table's last counts only if it is alone, since logs get cut short.
        witnesses = finals[:-1][others[:-1]] if others[:-1].any() else finals[-1:]
        is_regular = finals.sum() > 1 and witnesses.all()
        if (finals & ~others).any() and not is_regular:
            name = data.fields["action" if data.action else "reward"][0]
            conversion.warn(
                f"{data.table.place(int(rows[(finals & ~others).argmax()]), name)} is empty, so the row was taken as "
                "a final state, and ends an episode. If its values are missing, fill them in, or name the true "
                f"episodes with {with_map('episode', 'COLUMN')}."
            )
        causes["rows with only a final state"] = finals
    if not causes and data.following:
        causes["breaks between next and following observations"] = np.append(data.is_broken(rows[:-1], rows[1:]), True)
    return causes


def _ending_flags(data: Transitions, rows: Array, known: Array, conversion: Conversion) -> Array:
    is_step = ~data.blank[rows]
    steps = rows[is_step]
    timeouts = None if data.truncations is None else data.truncations[steps]
    if timeouts is None and known[:-1].any():  # A counter that starts again ends episodes as a timeout does.
        timeouts = (known | np.roll(known & ~is_step, -1))[is_step]
    whole = Rows(
        observations=nest({OBSERVATION + key: Picked(one, steps) for key, one in data.observation.leaves.items()}),
        rewards=data.reward.values[steps] if data.reward else None,
        terminations=None if data.terminations is None else data.terminations[steps],
        truncations=timeouts,
    )
    if ends_of_goal_data(whole, conversion) is None:
        flagged: Array = data.flagged[rows]
        return flagged
    ends: Array = np.zeros_like(known) if data.truncations is None else data.truncations[rows]
    return ends
