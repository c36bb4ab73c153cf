"""Sweeps whose runs are written and not trained, so that their numbers are known."""

import json
from dataclasses import asdict

from rlhub.sweeps import bridge
from rlhub.training.config import Schedule
from rlhub.training.runs import RunFolder


def write_run(folder, dataset, algo, settings, records, **summary):
    """A finished run's folder, without a checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = asdict(Schedule()) | bridge.resolved_settings(dataset, algo, settings, {}, None)
    described = {"algorithm": algo, "dataset": {"name": "data", "digest": dataset.digest}, "env": None}
    (folder / "run.json").write_text(
        json.dumps({"format_version": 1, **described, "presets": [], "settings": settings})
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    usual = {"steps": records[-1]["step"], "evaluations": {}, "seconds": {"update": 1}, "dataset_mean_return": None}
    RunFolder(folder).finish(usual | summary)


def scored(returns, **more):
    """The records and the summary of a run that had these returns, at steps 10, 20 and so on."""
    names = {"return": returns} | {name: [value] * len(returns) for name, value in more.items()}
    records = [
        {"step": 10 * (number + 1), **{f"test/{name}": values[number] for name, values in names.items()}}
        for number in range(len(returns))
    ]
    return {"records": records, "evaluations": {"test": {"mean": returns[-1], "normalized": None, **more}}}


def stand_in_trainer(monkeypatch, outcome=lambda algo, seed: scored([seed])):
    """Sweeps then write what `outcome` gives. Returns a list that gets each job's arguments."""
    jobs = []

    def train_seeds(dataset, algo, folders, settings, options):
        jobs.append({"algo": algo, "seeds": list(folders), "settings": settings, "options": options})
        for seed, folder in folders.items():
            write_run(folder, dataset, algo, settings | {"seed": seed}, **outcome(algo, seed))
        return dict.fromkeys(folders)

    monkeypatch.setattr(bridge, "train_seeds", train_seeds)
    return jobs
