"""What a sweep returns, and the files that it leaves beside its runs."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rlhub.core.progress import logger
from rlhub.errors import UsageError, unknown_choice
from rlhub.off_policy.results import Ranking
from rlhub.off_policy.sentences import choice
from rlhub.store.staging import new_file
from rlhub.sweeps.csv_table import as_csv
from rlhub.sweeps.curves import as_svg
from rlhub.sweeps.latex_table import as_latex
from rlhub.sweeps.outcomes import outcomes_of, unscored_runs
from rlhub.sweeps.plan import CSV_FILE, CURVES_FILE, LATEX_FILE, Group
from rlhub.sweeps.selection import Request, Selection, selections_of
from rlhub.sweeps.table import Row, Table, score_rows
from rlhub.training.result import Run, load_run


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Sweep:
    """A sweep that has ended.

    Example:
        >>> import rlhub
        >>> result = rlhub.sweep("pendulum-mixed", "bc", seeds=[0], steps=2, eval_episodes=1, out="runs/one")
        >>> result.failures, (result.path / "results.csv").exists()
        ({}, True)
    """

    path: Path
    failures: dict[str, str]
    """What went wrong, by the name of each run that failed."""
    _groups: Sequence[Group]
    _rows: Sequence[Row]
    _selections: Mapping[str, Selection]

    @cached_property
    def runs(self) -> list[Run]:
        """The finished runs, by dataset, algorithm, grid point and seed. They are loaded on first use."""
        return [
            load_run(folder, group.algo, group.settings.get("encoder"), [group.dataset])
            for group in self._groups
            for seed, folder in group.folders.items()
            if group.run_name(seed) not in self.failures
        ]

    def table(self) -> Table:
        """A dict for each dataset, algorithm and grid point, in a list that prints as a table."""
        return Table(deepcopy(self._rows), len(self.failures), list(self._selections.values()))

    @property
    def rankings(self) -> dict[str, Ranking]:
        """By the name of each dataset whose runs were ranked by off-policy evaluation, what it says of them."""
        return {name: own.ranking for name, own in self._selections.items() if own.ranking is not None}

    def best(self, dataset: str | None = None) -> Run:
        """The run with the highest off-policy estimate, on the only dataset or on the one that is named.

        It logs a warning unless the run is clearly ahead of all others and of the log. With no estimate it is an error.
        """
        names = list(dict.fromkeys(group.dataset_name for group in self._groups))
        if dataset is None and len(names) > 1:
            raise UsageError(f"The sweep has several datasets. Name one, as in best({names[0]!r}).")
        if dataset is not None and dataset not in names:
            raise unknown_choice("dataset", dataset, names)
        if (selection := self._selections.get(dataset or names[0])) is None:
            raise UsageError("The runs were not ranked by off-policy evaluation. See table(), or sweep with ope=True.")
        if selection.ranking is None or selection.ranking.best is None:
            raise UsageError(f"No run can be called the best. {selection}")
        ranking, lead = selection.ranking, selection.ranking.lead_over_log
        if ranking.tied or not (lead and lead.low > 0) or len(ranking.leads) < len(ranking) - 1:
            logger.warning("%s", " ".join(choice(ranking)))
        return selection.runs[selection.ranking.best]

    @property
    def _folders(self) -> list[Path]:
        """The folders of its own runs. `path` may also hold those of earlier sweeps."""
        return [folder for group in self._groups for folder in group.folders.values()]

    def __repr__(self) -> str:
        return f"Sweep in {self.path}\n{self.table()}"


def sum_up(groups: Sequence[Group], failures: dict[str, str], out: Path, request: Request) -> Sweep:
    """Write the tables and the curves, in place of any earlier ones, and rank the runs that have no simulator."""
    for name, problem in unscored_runs(groups, failures).items():
        logger.warning("%s has no return, and is in no mean of returns. %s", name, problem)
    outcomes = outcomes_of(groups, failures)
    rows = score_rows(outcomes)
    texts = {CSV_FILE: as_csv(rows), LATEX_FILE: as_latex(rows, len(failures)), CURVES_FILE: as_svg(outcomes)}
    for name, text in texts.items():
        with new_file(out / name, overwrite=True) as staged:
            staged.write_bytes(text.encode())
    selections = selections_of(groups, failures, request)
    return Sweep(path=out, failures=failures, _groups=groups, _rows=rows, _selections=selections)


def run_folders_of(sweep: Sweep) -> list[Path]:
    """The folders of a sweep's own runs, for the report."""
    return sweep._folders  # noqa: SLF001 - The one way in, which keeps them out of the public surface.
