"""Write docs/catalogue.md from the registry."""

import itertools
import textwrap
from pathlib import Path

import rlhub
from rlhub.core.spec import DatasetSpec
from rlhub.core.wording import format_bytes
from rlhub.dataset.scoring import id_can_be_scored

PATH = Path(__file__).parents[1] / "docs" / "catalogue.md"

INTRODUCTION = """# Catalogue

<!-- Written by scripts/write_catalogue.py. -->

`rlhub list PATTERN` and `rlhub info ID` have the details, citations included. An id may have its family in front, as in
`d4rl:hopper-medium-v2`. Any other Minari id, and any LeRobot repository on the Hub, loads too. The data belongs to the
people who made it, under their licences. A schema that is not in the registry is known once the files are read.

{scored} ids can be fetched and scored in one of rlhub's [simulators](simulators.md). Minari's bring their own.

| family | ids | can be scored | format | on disk | schemas known | licence |
|---|---|---|---|---|---|---|"""
SCORING = {
    True: "Can be scored",
    None: "Can be scored if the files name a Gymnasium id",
    False: "No simulator",
}


def row(family: str, specs: list[DatasetSpec]) -> str:
    sizes = [spec.disk_bytes for spec in specs if spec.disk_bytes]
    withdrawn = sum(bool(spec.withdrawn) for spec in specs)
    scoring = [id_can_be_scored(spec) for spec in specs]
    cells = (
        f"[{family}](#{family})",
        f"{len(specs)}" + f" ({withdrawn} withdrawn)" * bool(withdrawn),
        "see the files" if None in scoring else scoring.count(True),
        ", ".join(sorted({spec.format for spec in specs})),
        " to ".join(dict.fromkeys(format_bytes(pick(sizes)) for pick in (min, max) if sizes)),
        sum(bool(spec.observation_space) for spec in specs),
        ", ".join(sorted({(spec.licence or "unknown").partition(" (")[0] for spec in specs})),
    )
    return f"| {' | '.join(map(str, cells))} |"


def catalogue() -> str:
    ordered = sorted(rlhub.list_datasets(), key=lambda spec: spec.family)
    families = {family: list(specs) for family, specs in itertools.groupby(ordered, lambda spec: spec.family)}
    scored = sum(bool(id_can_be_scored(spec)) and not spec.withdrawn for spec in ordered)
    sections = ["\n".join([INTRODUCTION.format(scored=f"{scored:,}"), *itertools.starmap(row, families.items())])]
    for family, specs in families.items():
        sections.append(f"## {family}")
        for answer, label in SCORING.items():
            if ids := ", ".join(f"`{spec.id}`" for spec in specs if id_can_be_scored(spec) is answer):
                text = f"**{label}:** {ids}"
                sections.append(textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False))
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PATH.write_text(catalogue(), "utf-8")
