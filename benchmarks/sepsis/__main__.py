"""python -m benchmarks.sepsis: how often the intervals of rlhub.ope hold the truth, on logs of ICU-Sepsis.

It needs the tables of the package icu-sepsis, and none of its dependencies. Each log's results are kept, so start the
same command again to go on from where it stopped.
"""

import argparse
import json
import tempfile
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import rlhub
from benchmarks.harness import WORK
from benchmarks.sepsis import tables
from benchmarks.sepsis.policies import FAR, icu_sepsis

FOLDER = WORK / "sepsis"
PROPENSITIES = {"logged": "info.p", "estimated": None}


def results_of(episodes: int, seed: int) -> dict[str, tables.Results]:
    saved = FOLDER / f"{episodes}-{seed}.json"
    if not saved.exists():
        mdp, clinicians, policies = icu_sepsis()
        near = {name: policy.__getitem__ for name, policy in policies.items() if name not in FAR}
        far, found = {name: policies[name].__getitem__ for name in FAR}, {}
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            log = mdp.log(clinicians, episodes, seed, Path(folder, "log"))
            for kind, propensity in PROPENSITIES.items():
                judge = partial(rlhub.ope, dataset=log, gamma=1, propensity=propensity, seed=seed)
                # Whether the data can tell does not depend on Q, and fitting that takes most of the time.
                results = {**judge(near), **judge(far, estimators="wis")}
                found[kind] = {name: result.as_json() for name, result in results.items()}
            (whole := Path(folder, "results")).write_text(json.dumps(found))
            whole.replace(saved)
    return json.loads(saved.read_text())


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--episodes", type=int, default=10_000, help="in each log")
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args()
    try:
        mdp, clinicians, policies = icu_sepsis()
    except PackageNotFoundError:
        parser.error("the MDP is missing. Run: pip install --no-deps icu-sepsis")
    FOLDER.mkdir(parents=True, exist_ok=True)
    logs = [results_of(given.episodes, given.first_seed + number) for number in range(given.logs)]
    truths, usual = {name: mdp.value(policy) for name, policy in policies.items()}, mdp.value(clinicians)
    accuracy = ["coverage", "width", "error"]
    print(f"The clinicians' policy is worth {usual:.4f}.\n")
    for kind in PROPENSITIES:
        print(f"With {kind} propensities:\n")
        own = [log[kind] for log in logs]
        header = ["policy", "true value", "effective size", "recommended", *accuracy, "gain's coverage"]
        print_table(header, tables.by_policy(own, truths, usual))
        print_table(["estimator", *accuracy, "rank correlation"], tables.by_estimator(own, truths))


if __name__ == "__main__":
    main()
