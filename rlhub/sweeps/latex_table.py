"""A sweep's scores as a booktabs table, with datasets against algorithms."""

import math
from collections.abc import Sequence

from rlhub.core.wording import printable
from rlhub.sweeps.outcomes import NORMALISED, RETURN
from rlhub.sweeps.table import Row, caveats, decimals_for, label_of

_PAGE_CHARACTERS = 80
_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    # At the start of a row, these would be read as arguments of the line break before it.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
    }
)


def _escaped(text: str) -> str:
    return printable(text).translate(_ESCAPES).replace("--", "-{}-")


def _number(mean: float, std: float | None, seeds: int | None) -> str:
    if not math.isfinite(mean):
        return "not finite"
    decimals = decimals_for(mean)
    spread = "" if std is None else rf" \pm {std:.{decimals}f}"
    return f"${mean:.{decimals}f}{spread}$" + ("" if seeds is None else f" ({seeds})")


def _caption(rows: Sequence[Row], counts: set[int], failed: int) -> str:
    if not rows:
        sentences = ["No run has a score."]
    elif counts == {1}:
        sentences = ["Each score is that of one seed."]
    elif len(counts) == 1:
        sentences = [rf"Mean $\pm$ sample standard deviation over {max(counts)} seeds."]
    else:
        sentences = [r"Mean $\pm$ sample standard deviation over seeds, whose number is in parentheses."]
    if any(row["score"] in (RETURN, NORMALISED) for row in rows):
        sentences.append("Returns are those of the last policy.")
    if any("seeds" not in row for row in rows):
        sentences.append("A score over several datasets is the mean of all their runs.")
    return " ".join([*sentences, *map(_escaped, caveats(rows, failed))])


def _cells(rows: Sequence[Row], *, counts_seeds: bool) -> dict[tuple[str, str], dict[str, str]]:
    """For each dataset and measure, each algorithm's cell."""
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for row in rows:
        seeds = row["runs"] if counts_seeds and "seeds" in row else None
        cells.setdefault((row["dataset"], row["score"]), {})[label_of(row)] = _number(row["mean"], row["std"], seeds)
        if row["success_rate"] is not None:
            rate = _number(row["success_rate"], row["success_rate_std"], seeds)
            cells.setdefault((row["dataset"], "success rate"), {})[label_of(row)] = rate
    return cells


def as_latex(rows: Sequence[Row], failed: int) -> str:
    counts = {row["runs"] for row in rows if "seeds" in row}
    cells, labels = _cells(rows, counts_seeds=len(counts) > 1), list(dict.fromkeys(map(label_of, rows)))
    lines = [["Dataset", "Score", *map(_escaped, labels)]]
    lines += [[*map(_escaped, key), *(own.get(label, "--") for label in labels)] for key, own in cells.items()]
    heads, names = 1, 2
    # A page has more room downwards, so the side that would be wider runs that way.
    turned = [list(column) for column in zip(*lines, strict=True)]
    if _width(lines) > max(_width(turned), _PAGE_CHARACTERS):
        lines, heads, names = turned, 2, 1
    body = ["    " + " & ".join(line) + r" \\" for line in lines]
    return "\n".join(
        [
            r"% This table needs \usepackage{booktabs}.",
            r"\begin{table}",
            r"  \centering",
            r"  \small",
            rf"  \caption{{{_caption(rows, counts, failed)}}}",
            r"  \smallskip",
            rf"  \begin{{tabular}}{{{'l' * names}{'r' * (len(lines[0]) - names)}}}",
            r"    \toprule",
            *body[:heads],
            r"    \midrule",
            *body[heads:],
            r"    \bottomrule",
            r"  \end{tabular}",
            r"\end{table}",
            "",
        ]
    )


def _width(lines: Sequence[Sequence[str]]) -> int:
    return sum(max(map(len, column)) for column in zip(*lines, strict=True))
