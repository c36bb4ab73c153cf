"""`rlhub.sweep`."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from rlhub.core.wording import counted, printable
from rlhub.dataset.dataset import Dataset
from rlhub.errors import check_count, check_flag, check_path, check_text
from rlhub.sweeps.plan import plan_groups
from rlhub.sweeps.result import Sweep, sum_up
from rlhub.sweeps.running import run_groups
from rlhub.sweeps.selection import checked_request, holding_out

Source = Dataset | str | os.PathLike[str]


def sweep(
    datasets: Source | Iterable[Source] | Mapping[str, Source],
    algos: str | type | Iterable[str | type],
    *,
    seeds: Iterable[int] = range(3),
    grid: Mapping[str, Iterable[Any]] | None = None,
    out: str | os.PathLike[str] = "runs/sweep",
    together: bool | None = None,
    jobs: int | None = 1,
    ray: str | None = None,
    ope: bool | Mapping[str, Any] | None = None,
    **settings: Any,
) -> Sweep:
    """Train every algorithm on every dataset, at every grid point, with every seed. Call it again to resume.

    A run that fails does not stop the others. It gives a warning, and is listed in the result's `failures`.

    Args:
        datasets: One or several ids, paths or datasets, or a dict from names to them.
        algos: One or several of what `train` takes.
        seeds: The seeds to train for each setting.
        grid: Values to try, such as `{"expectile": [0.7, 0.9]}`. Objects need names: give a dict in place of the list.
        out: The folder for the runs, `results.csv`, `results.tex` and `curves.svg`.
        together: Train a setting's seeds as one stacked model. By default, on a GPU.
        jobs: How many processes train at once. With 1 it is this one, and None starts one for each core.
        ray: The address of a Ray cluster. It runs as many jobs as fit, or at most `jobs` if that is above 1.
        ope: Whether to rank the runs by off-policy evaluation, or the options of `rlhub.ope` to do it with. Without
            `validation`, it holds out 30% of the episodes. By default, for many short episodes with no simulator.
        settings: The settings and options of `train`. Each, like each axis, goes to the algorithms that have it.

    Returns:
        The sweep, with its `runs`, its `table()` and its `failures`, and without a simulator its `best()` run.

    Example:
        >>> import rlhub
        >>> short = {"steps": 2, "hidden_sizes": (8,), "eval_episodes": 1}
        >>> result = rlhub.sweep("pendulum-mixed", "iql", seeds=range(2), grid={"beta": [1, 3]}, **short)
        >>> len(result.runs), [row["runs"] for row in result.table()]
        (4, [2, 2])
    """
    workers = None if jobs is None or check_count("jobs", jobs) == 1 else jobs
    path, ray = check_path("out", out).absolute(), None if ray is None else check_text("ray", ray)
    together = None if together is None else check_flag("together", together)
    groups = plan_groups(datasets, algos, seeds=seeds, grid={} if grid is None else grid, out=path, settings=settings)
    groups = holding_out(groups, request := checked_request(ope))
    failures = run_groups(groups, together=together, here=jobs == 1 and not ray, workers=workers, ray=ray)
    result = sum_up(groups, failures, path, request)
    if failures:
        name, problem = next(iter(failures.items()))
        message = f"{counted(len(failures), 'run')} failed; see the result's failures. The first is {name}: {problem}"
        warnings.warn(printable(message), RuntimeWarning, stacklevel=2)
    return result
