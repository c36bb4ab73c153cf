"""`rlhub.report`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlhub.dataset.dataset import Dataset
from rlhub.errors import StoreError, UsageError, check_path
from rlhub.reporting.dataset_page import dataset_page
from rlhub.store.manifest import is_store
from rlhub.store.staging import new_file


def runs_in(folder: Path) -> list[Path]:
    """A run's folder, or the runs at any depth below a folder."""
    runs, seen = [], set()
    for place, folders, files in os.walk(folder, followlinks=True):
        path = Path(place).resolve()
        is_new, is_run = path not in seen, "run.json" in files  # A link may lead in a circle.
        seen.add(path)
        if is_new and is_run:
            runs.append(path)
        # Hidden folders hold files that are still being written.
        is_searched = is_new and not is_run and not is_store(path)
        folders[:] = sorted(name for name in folders if is_searched and not name.startswith("."))
    return runs


def _run_folders(given: Any) -> list[Path]:
    from rlhub.sweeps.result import Sweep, run_folders_of  # It needs torch.

    if isinstance(given, Sweep):  # Its folder may also hold the runs of earlier sweeps.
        places: list[Any] = run_folders_of(given)
    else:
        path = given if isinstance(given, str | os.PathLike) else getattr(given, "path", None)
        places = [] if path is None else [path]
    if not (folders := [run for place in places for run in runs_in(Path(place).expanduser())]):
        raise UsageError(
            f"report takes one dataset, one result of ope, or runs that were written to a folder, not {given!r:.80}."
        )
    return folders


def _page_about_policies(subject: Any) -> str:
    from rlhub.off_policy.results import OffPolicyResult, Ranking  # These need torch.
    from rlhub.reporting.estimates_page import estimates_page
    from rlhub.reporting.run_page import runs_page

    if isinstance(subject, OffPolicyResult | Ranking):
        return estimates_page(subject)
    several = list(subject) if isinstance(subject, Iterable) and not isinstance(subject, str) else [subject]
    return runs_page(list(dict.fromkeys(path for given in several or [subject] for path in _run_folders(given))))


def report(subject: Any, out: str | os.PathLike[str]) -> Path:
    """Write one self-contained HTML page about a dataset, training runs, or off-policy estimates.

    A dataset's page has the findings of `check`, returns, sample episodes and distributions. A page about runs has
    their results, learning curves and settings, and the intervals that a sweep or `rlhub eval --ope` left with them.

    Args:
        subject: A dataset; what `ope` returned; or a run, a sweep's result, a folder with runs at any depth, or a list
            of those.
        out: The file to write. An earlier page there is replaced.

    Returns:
        The page's absolute path.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("pendulum-mixed")
        >>> rlhub.report(ds.select([0, 1]), "pendulum.html").name
        'pendulum.html'
    """
    target = check_path("out", out).absolute()
    if target.exists() and target.suffix.lower() not in (".html", ".htm"):
        raise StoreError(f"{target} exists, and is no HTML page. Choose another path.")
    page = dataset_page(subject) if isinstance(subject, Dataset) else _page_about_policies(subject)
    with new_file(target, overwrite=True) as staged:
        staged.write_bytes(page.encode())
    return target
