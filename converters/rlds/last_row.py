"""Whether an RLDS episode's last row is a step, or only its final observation. No metadata says it."""

import itertools
from contextlib import closing, suppress

from rlhub.core.episode import REWARD
from rlhub.core.format import Conversion
from rlhub.core.source import Source
from rlhub.core.trees import Array, Leaves
from rlhub.errors import FormatError, unknown_choice

from .._common.tfrecord import records
from .folder import Prepared
from .reader import FLAGS, IS_LAST, Reader

_PROBED_EPISODES = 16
_LAST_ROWS = {
    "final": "Each last row was read as the final observation, without its action and reward",
    "step": "Each last row was read as a step, and the observation after it is unknown",
}


def _is_blank(values: Array) -> bool:
    """Whether all values are ones that pad: zero, NaN or empty text."""
    return not any(values.flat) if values.dtype.hasobject else not ((values != 0) & (values == values)).any()


def _ends_in_padding(signals: Leaves) -> bool:
    """Whether the last row is marked as last, and holds no action and no reward."""
    is_marked = IS_LAST in signals and signals[IS_LAST][-1]
    return bool(is_marked) and all(_is_blank(values[-1:]) for key, values in signals.items() if key not in FLAGS)


def _guess_last_row(source: Source, shard: str, reader: Reader) -> str:
    """Only the first shard is asked, so that a part of a dataset agrees with the whole."""
    has_acted = False
    with closing(records(source.chunks(shard), source.label(shard))) as stream:
        for record in itertools.islice(stream, _PROBED_EPISODES):
            with suppress(FormatError):  # Reading the episode reports it.
                example = record.example()
                if rows := reader.rows(example):
                    signals = reader.signals(example, rows)
                    if not _ends_in_padding(signals):
                        return "step"
                    has_acted |= any(not _is_blank(v) for key, v in signals.items() if key not in FLAGS)
    return "final" if has_acted else "step"


def choose_last_row(source: Source, split: Prepared, reader: Reader, conversion: Conversion) -> str:
    if (given := conversion.options.get("last_row")) is not None:
        if given not in list(_LAST_ROWS):
            raise unknown_choice("last_row", given, _LAST_ROWS)
        conversion.note(f"{_LAST_ROWS[given]}, as last_row={given} asked.")
        return str(given)
    guess = _guess_last_row(source, next(iter(split.shards)), reader)
    evidence, other = ("end", "step") if guess == "final" else ("do not clearly end", "final")
    conversion.note(
        f"{_LAST_ROWS[guess]}: the first episodes {evidence} in a row of padding. "
        f"The format option last_row={other} overrides this."
    )
    return guess


def is_final_observation(last_row: str, signals: Leaves, conversion: Conversion) -> bool:
    if last_row == "step":
        return False
    if "last_row" in conversion.options:
        if REWARD in signals and not _is_blank(signals[REWARD][-1:]):
            conversion.warn("Some last rows hold a reward, which last_row=final leaves out.")
        return True
    if not (is_padded := _ends_in_padding(signals)):
        conversion.warn(
            "Unlike the first episodes, some do not end in a row of padding. Their last row was kept as a step. "
            "The format option last_row=step or last_row=final reads all alike."
        )
    return is_padded
