"""LIBERO: 130 tasks with an instruction each. An id is one task, or a whole suite."""

from collections.abc import Iterator

from rlhub.plugin import DatasetSpec, Family, Origin

from ._shared import hub_url
from .tables import read_table

_HUB = hub_url("yifengzhu-hf/LIBERO-datasets")


def _spec(name: str, origin: Origin, content: str) -> DatasetSpec:
    return DatasetSpec(
        id=name,
        family="libero",
        format="robomimic",
        revision="main",
        origins=(origin,),
        description=f"Human demonstrations of {content}, with two cameras at 128 x 128.",
        licence="CC BY 4.0",
        citation=(
            "Liu, Zhu, Gao, Feng, Liu, Zhu, Stone. LIBERO: Benchmarking Knowledge Transfer for Lifelong Robot "
            "Learning. NeurIPS 2023. arXiv:2306.03310"
        ),
    )


def _specs() -> Iterator[DatasetSpec]:
    suites: dict[str, list[Origin]] = {}
    for row in read_table("libero_tasks.csv"):
        suite, file = row["suite"], f"{row['task']}_demo.hdf5"
        suites.setdefault(suite, []).append(Origin(file))
        yield _spec(f"{suite}/{row['task']}", Origin(f"{_HUB}/{suite}/{file}"), "one LIBERO task")
    for suite, files in suites.items():
        yield _spec(suite, Origin(f"{_HUB}/{suite}/", files=tuple(files)), f"the {len(files)} tasks of {suite}")


FAMILY = Family(name="libero", specs=_specs)
