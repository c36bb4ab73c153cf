"""Datasets x algorithms x seeds, in local processes or on a Ray cluster."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rlhub.dataset.dataset import Dataset
from rlhub.errors import RlhubError, UsageError, unknown_choice
from rlhub.progress import logger
from rlhub.threads import cores
from rlhub.training.algorithms import algorithm_class, algorithm_name
from rlhub.training.config import Schedule, names_of
from rlhub.training.evaluation.scores import aggregate
from rlhub.training.io_spec import has_discrete_actions
from rlhub.training.presets import make_plan
from rlhub.training.runs import RunFolder
from rlhub.training.trainer import train
from rlhub.workers import locally, on_ray


@dataclass(frozen=True)
class Job:
    name: str
    dataset: Dataset
    """It pickles by path, so every worker must see the same cache."""
    algo: str
    settings: dict[str, Any]
    options: Mapping[str, Any]
    folder: Path

    def __str__(self) -> str:
        return f"{self.name} {self.algo} seed {self.settings['seed']}"


def plan_jobs(
    datasets: Mapping[str, Dataset],
    algos: Sequence[str],
    seeds: Sequence[int],
    out: Path,
    settings: Mapping[str, Any],
    options: Mapping[str, Any],
) -> list[Job]:
    """A setting goes to each algorithm that has it. One that none has is an error."""
    jobs, known = [], dict.fromkeys(names_of(Schedule))
    for name, dataset in datasets.items():
        for algo in dict.fromkeys(map(algorithm_name, algos)):
            own = names_of(algorithm_class(algo, is_discrete=has_discrete_actions(dataset)).Config)
            known |= dict.fromkeys(own)
            given = {key: value for key, value in settings.items() if key in (*own, *names_of(Schedule))}
            folder = out.absolute() / re.sub(r"[^\w.-]+", "_", name) / algo
            jobs += [
                Job(name, dataset, algo, given | {"seed": s}, options, folder / f"seed-{s}")
                for s in dict.fromkeys(seeds)
            ]
    for name in settings.keys() - known.keys():
        raise unknown_choice("setting", name, known)
    if len({job.folder for job in jobs}) < len(jobs):
        raise UsageError("Two of the datasets would share a run folder, because their names are alike. Rename one.")
    return jobs


def _is_finished(job: Job) -> bool:
    """Also checks the job's settings, so that a mistake shows before any run starts."""
    folder = RunFolder(job.folder)
    saved = folder.description() if folder.holds_run else None
    try:
        schedule = make_plan(job.dataset, job.algo, job.settings, job.options.get("preset"), saved).schedule
    except UsageError as error:
        raise UsageError(f"{job}: {error}") from error
    is_as_long = saved and all(saved["settings"][name] == getattr(schedule, name) for name in ("steps", "epochs"))
    return bool(is_as_long and folder.summary())


def _work(job: Job, threads: int | None) -> str | None:
    """Run or resume a job, and return what went wrong, if anything."""
    if threads:
        torch.set_num_threads(threads)
    try:
        train(job.dataset, job.algo, out=job.folder, resume=True, **job.options, **job.settings)
    except RlhubError as error:
        return str(error)
    except Exception as error:  # Running out of memory in one run must not cost the others.
        return repr(error)
    return None


def _results(jobs: Sequence[Job], count: int | None, ray_address: str | None) -> Iterator[tuple[Job, Any]]:
    if ray_address:
        likes_gpu = str(jobs[0].options.get("device") or "cuda").startswith("cuda")
        return on_ray(partial(_work, threads=None), jobs, ray_address, most=count, likes_gpu=likes_gpu)
    # Small networks gain more from a process on each core than from threads, but a GPU is shared.
    count = min(count or (1 if torch.cuda.is_available() else cores()), len(jobs))
    return locally(partial(_work, threads=max(1, cores() // count)), jobs, count)


def run_jobs(jobs: Sequence[Job], *, workers: int | None, ray_address: str | None) -> dict[str, str]:
    """Run what is not finished. One failure does not stop the rest; each is returned by its job's name."""
    pending = [job for job in jobs if not _is_finished(job)]
    logger.info("%d of %d runs are finished.", len(jobs) - len(pending), len(jobs))
    failures = {}
    for job, problem in _results(pending, workers, ray_address) if pending else ():
        logger.info("%s: %s", job, "failed" if problem else "finished")
        if problem:
            failures[str(job)] = str(problem)
    return failures


def score_table(jobs: Sequence[Job]) -> list[dict[str, Any]]:
    """A row for each dataset and algorithm, from last policies. Normalised scores also add up over datasets."""
    groups: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for job in jobs:
        if result := (RunFolder(job.folder).summary() or {}).get("evaluations", {}).get("test"):
            measure = "return" if result["normalized"] is None else "normalised"
            groups[job.name, job.algo, measure].append(result["mean" if measure == "return" else "normalized"])
    rows = [
        {"dataset": name, "algo": algo, "score": measure, "scores": scores, **aggregate([scores])}
        for (name, algo, measure), scores in groups.items()
    ]
    for algo in dict.fromkeys(job.algo for job in jobs):
        normalised = [
            scores for (_, other, measure), scores in groups.items() if (other, measure) == (algo, "normalised")
        ]
        if len(normalised) > 1:
            rows.append(
                {
                    "dataset": f"all {len(normalised)} normalised",
                    "algo": algo,
                    "score": "normalised",
                    **aggregate(normalised),
                }
            )
    return rows
