"""Write docs/catalogue.md from the registry."""

import itertools
import textwrap
from pathlib import Path

import rlhub
from rlhub.core.spec import DatasetSpec
from rlhub.core.wording import format_bytes

PATH = Path(__file__).parents[1] / "docs" / "catalogue.md"

INTRODUCTION = """# Catalogue

<!-- Written by scripts/write_catalogue.py. -->

`rlhub list PATTERN` and `rlhub info ID` have the details, citations included. An id may have its family in front, as in
`d4rl:hopper-medium-v2`. Any other Minari id, and any LeRobot repository on the Hub, loads too. The data belongs to the
people who made it, under their licences. A schema that is not in the registry is known once the files are read.

| family | ids | format | on disk | schemas known | licence |
|---|---|---|---|---|---|"""


def row(family: str, specs: list[DatasetSpec]) -> str:
    sizes = [spec.disk_bytes for spec in specs if spec.disk_bytes]
    withdrawn = sum(bool(spec.withdrawn) for spec in specs)
    cells = (
        f"[{family}](#{family})",
        f"{len(specs)}" + f" ({withdrawn} withdrawn)" * bool(withdrawn),
        ", ".join(sorted({spec.format for spec in specs})),
        " to ".join(dict.fromkeys(format_bytes(pick(sizes)) for pick in (min, max) if sizes)),
        sum(bool(spec.observation_space) for spec in specs),
        ", ".join(sorted({(spec.licence or "unknown").partition(" (")[0] for spec in specs})),
    )
    return f"| {' | '.join(map(str, cells))} |"


def catalogue() -> str:
    ordered = sorted(rlhub.list_datasets(), key=lambda spec: spec.family)
    families = {family: list(specs) for family, specs in itertools.groupby(ordered, lambda spec: spec.family)}
    sections = ["\n".join([INTRODUCTION, *itertools.starmap(row, families.items())])]
    for family, specs in families.items():
        ids = ", ".join(f"`{spec.id}`" for spec in specs)
        sections += [f"## {family}", textwrap.fill(ids, 120, break_long_words=False, break_on_hyphens=False)]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PATH.write_text(catalogue(), "utf-8")
