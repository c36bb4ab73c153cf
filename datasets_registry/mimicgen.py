"""MimicGen: a few human demonstrations of each task, and the sets generated from them."""

from collections.abc import Iterator

from rlhub.plugin import DatasetSpec, Environment, Family

from ._shared import hub_url, listed_file
from .tables import read_table

_HUB = hub_url("amandlek/mimicgen_datasets")
_GROUPS = {
    "source": "The human demonstrations that MimicGen starts from",
    "core": "Demonstrations that MimicGen generated for one distribution of starts",
    "object": "Demonstrations that MimicGen generated for other objects",
    "robot": "Demonstrations that MimicGen generated for one robot arm",
    "large_interpolation": "Demonstrations that MimicGen generated with long interpolated segments",
}


def _specs() -> Iterator[DatasetSpec]:
    for row in read_table("mimicgen_datasets.csv"):
        group, _, task = row["id"].partition("/")
        yield DatasetSpec(
            id=row["id"],
            family="mimicgen",
            format="robomimic",
            revision="main",
            origins=(listed_file(f"{_HUB}/{row['id']}.hdf5", row),),
            description=f"{_GROUPS[group]}: {task}.",
            licence="CC BY 4.0",
            citation=(
                "Mandlekar, Nasiriany, Wen, Akinola, Narang, Fan, Zhu, Fox. MimicGen: A Data Generation System for "
                "Scalable Robot Learning using Human Demonstrations. CoRL 2023. arXiv:2310.17596"
            ),
            # The file gives the environment's registered name and settings.
            environment=Environment(id=task, library="robosuite", max_episode_steps=int(row["horizon"])),
            episodes=10 if group == "source" else None,
        )


FAMILY = Family(name="mimicgen", specs=_specs)
