"""An rlhub plug-in: a text format for walks along a corridor, and the id of a dataset in that format.

After a header, each line is one episode: the first cell, the moves, and how it ended.

    corridor-walks 1
    0 RRR goal
    0 RLRL stop
"""

import itertools
import re
from collections.abc import Iterator

from rlhub.errors import FormatError
from rlhub.plugin import Conversion, DatasetSpec, Episode, Episodes, Family, Format, Origin, Source

HEADER = b"corridor-walks 1"
WALK = re.compile(r"(\d+) ([LR]+) (goal|stop)")


def detect(source: Source) -> bool:
    return source.head().startswith(HEADER)


def read(source: Source, conversion: Conversion) -> Episodes:
    lines = source.path().read_text(errors="replace").splitlines()
    for number, line in enumerate(lines[1:], start=2):
        # This names the line in any error, and leaves it out under skip_bad_episodes=True.
        with conversion.episode(f"line {number}"):
            yield parse(line)


def parse(line: str) -> Episode:
    if (walk := WALK.fullmatch(line)) is None:
        raise FormatError(f"{line!r} should be like '0 RRL goal'")
    start, moves, ending = walk.groups()
    cells = itertools.accumulate((1 if move == "R" else -1 for move in moves), initial=int(start))
    last = [step == len(moves) - 1 for step in range(len(moves))]
    at_goal = [is_last and ending == "goal" for is_last in last]
    return Episode(
        observations=[[float(cell)] for cell in cells],  # One more than the actions: the final one is known.
        actions=["LR".index(move) for move in moves],
        rewards=at_goal,
        terminations=at_goal,
        truncations=[is_last and ending == "stop" for is_last in last],
    )


def specs() -> Iterator[DatasetSpec]:
    origin = Origin(
        "https://example.org/corridor/walks-v0.txt",
        size=54,
        sha256="908d026fec6392df3ef3816e3e1a3e4ad3ad571247ed0334b01fbd0cc51bc1a8",
    )
    yield DatasetSpec(
        id="corridor-walks-v0",
        family="corridor",
        format="corridor",
        origins=(origin,),
        description="Three made-up walks along a corridor.",
        licence="CC0-1.0",
        steps=13,
        episodes=3,
    )


FORMAT = Format(name="corridor", version=1, detect=detect, read=read)
FAMILY = Family(name="corridor", specs=specs)
