"""The datasets, algorithms and seeds of a sweep, from the forms in which they are given."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.summary import origin_of
from rlhub.errors import UsageError, check_count
from rlhub.loading.data_frames import is_data_frame, refuse_data_frame
from rlhub.loading.load import load
from rlhub.loading.request import resolve
from rlhub.training.registry import find_algorithm, portable


def _several(given: Any, kind: str) -> list[Any]:
    is_one = isinstance(given, str | os.PathLike | Dataset) or is_data_frame(given) or not isinstance(given, Iterable)
    items = [given] if is_one else list(given)
    if not items:
        raise UsageError(f"A sweep needs at least one {kind}, and none was given.")
    return items


def _with_name(source: Any) -> tuple[str, Dataset]:
    """A name depends on nothing but its dataset, so that the runs are found again in other company."""
    refuse_data_frame(source, "A sweep")
    if not isinstance(source, Dataset):
        request = resolve(source, {})
        return request.name, load(request)
    view = view_behind(source)
    if view.store:
        return str(view.about["provenance"].get("name") or view.store.name), source
    return f"{origin_of(view).get('name') or 'view'}-{source.digest[:8]}", source


def named_datasets(given: Any) -> dict[str, Dataset]:
    sources = _several(given, "dataset")
    if isinstance(given, Mapping):
        return {str(name): _with_name(source)[1] for name, source in given.items()}
    named: dict[str, Dataset] = {}
    for name, dataset in map(_with_name, sources):
        if named.setdefault(name, dataset).digest != dataset.digest:
            raise UsageError(
                f"Two of the datasets are called {name}, so their runs would mix. Name them in a dict, such as "
                '{"small": first, "large": second}.'
            )
    return named


def named_algorithms(given: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for algo in _several(given, "algorithm"):
        label = find_algorithm(algo).name
        is_a_name = isinstance(algo, str) and ":" not in algo
        meant = label if is_a_name else portable(algo)
        if named.setdefault(label, meant) != meant:
            raise UsageError(f"Two of the algorithms are called {label}, so their runs would mix. Rename one.")
    return named


def checked_seeds(given: Any) -> list[int]:
    if isinstance(given, str | bytes | Mapping) or not np.iterable(given):
        raise UsageError(f"seeds takes several seeds, such as range(5) or [3], not {given!r}.")
    return list(dict.fromkeys(check_count("A seed", seed, least=0) for seed in _several(given, "seed")))
