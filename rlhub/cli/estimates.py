"""`rlhub eval --ope`: which episodes judge the runs, and what is printed. It imports torch only once it runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhub.cli.output import echo, print_json
from rlhub.core.progress import logger
from rlhub.core.wording import counted
from rlhub.dataset.dataset import Dataset, concat
from rlhub.errors import UsageError

_NAME_IT = "Name the episodes to judge on: rlhub eval RUN DATASET --ope."


def _unseen(described: Mapping[str, Any], named: Dataset | None) -> Dataset:
    """The episodes that a run held out, unless other data than its own is named. With none, it is its own."""
    from rlhub.training.finetune import datasets_of
    from rlhub.training.held_out import held_out_share

    inputs = described.get("inputs", {})
    if named is not None:
        is_own = [source["digest"] for source in described.get("sources", ())] == [named.digest]
        return held_out_share([named], inputs) if is_own and described.get("held_out") else named
    is_elsewhere = isinstance(inputs.get("validation"), str)
    parts = datasets_of({"sources": [{"digest": inputs["validation"]}]} if is_elsewhere else described)
    if parts is None:
        raise UsageError(f"The run's {'validation ' * is_elsewhere}dataset is not in the cache. {_NAME_IT}")
    if described.get("held_out"):
        return held_out_share(parts, inputs)
    return parts[0] if len(parts) == 1 else concat(parts)


def _judging(descriptions: Sequence[Mapping[str, Any]], named: Dataset | None) -> tuple[Dataset, str]:
    """The episodes that judge all of the runs, and a sentence that says which they are."""
    chosen = {own.digest: own for own in (_unseen(described, named) for described in descriptions)}
    if len(chosen) > 1 and named is None:
        raise UsageError(f"The runs differ in their data, or in what they held out of it. {_NAME_IT}")
    dataset = next(iter(chosen.values())) if len(chosen) == 1 or named is None else named
    episodes, runs = counted(dataset.num_episodes, "episode"), "the runs" if len(descriptions) > 1 else "the run"
    if all(dataset.digest in (own.get("held_out"), own.get("inputs", {}).get("validation")) for own in descriptions):
        return dataset, f"Off-policy evaluation on the {episodes} that {runs} held out."
    if named is None:
        return dataset, f"Off-policy evaluation on all {episodes} of the data of {runs}."
    # A copy of the training data, in another file or with more rows, is another dataset.
    return (
        dataset,
        f"Off-policy evaluation on all {episodes} of the dataset. It holds only if training saw none.",
    )


def _policies(folders: Mapping[str, Path], which: Mapping[str, Any], device: str | None) -> dict[str, Any]:
    from rlhub.off_policy.targets import Player
    from rlhub.training.registry import known_as
    from rlhub.training.runs import RunFolder
    from rlhub.training.saved_policy import load_policy

    policies = {}
    for name, folder in folders.items():
        # Among several runs, --algo is for those that need it.
        is_known = len(folders) > 1 and known_as(RunFolder(folder).description()["algorithm"]) is not None
        policies[name] = load_policy(folder, device=device, **{**which, **({"algo": None} if is_known else {})})
        try:
            Player(policies[name])
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from error
    return policies


def print_estimates(
    folders: Mapping[str, Path],
    named: Dataset | None,
    which: Mapping[str, Any],
    options: Mapping[str, Any],
    *,
    as_json: bool,
) -> None:
    """`which` has the options of `load_policy`, and `options` those of `ope`."""
    from rlhub.off_policy.ope import check_options
    from rlhub.off_policy.saved import rank_runs
    from rlhub.training.runs import RunFolder

    check_options(options)
    policies = _policies(folders, which, options["device"])
    descriptions = [RunFolder(folder).description() for folder in folders.values()]
    dataset, heading = _judging(descriptions, named)
    for start in sorted({described.get("init_from") or "" for described in descriptions} - {""}):
        logger.warning("If the run %s, which training started from, saw these episodes, the estimates flatter.", start)
    ranking = rank_runs(policies, folders, dataset, options, checkpoint=which["checkpoint"])
    found = ranking if len(ranking) > 1 else next(iter(ranking.values()))
    if as_json:
        logger.info("%s", heading)
        print_json({**found.as_json(), "dataset": dataset.digest})
    else:
        echo(f"{heading}\n\n{found!r}")
