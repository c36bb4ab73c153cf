"""What an Arrow schema declares about its columns: labels, categories and units of time."""

from collections.abc import Iterator
from typing import Any

from rlhub.core.limits import check_nesting
from rlhub.core.metadata import parse_json


def declared_labels(schema: Any) -> dict[str, list[str]]:
    """The names of each `ClassLabel`, by its column. Nested columns have slashes."""
    if (written := (schema.metadata or {}).get(b"huggingface")) is None:
        return {}
    features = parse_json(written, "the list of features").get("info", {}).get("features")
    return {"/".join(key): names for key, names in _labels(features, ())}


def categorical_fields(schema: Any) -> frozenset[str]:
    """The columns that are categorical. Arrow may code plain numbers too, so those count only where pandas says so."""
    from pyarrow import types

    described = parse_json((schema.metadata or {}).get(b"pandas", b"{}"), "the metadata of pandas").get("columns", ())
    coded = (field for field in schema if types.is_dictionary(field.type))
    return frozenset(
        [column.get("field_name") for column in described if column.get("pandas_type") == "categorical"]
        + [field.name for field in coded if "string" in str(field.type.value_type)]
    )


def declared_times(schema: Any) -> dict[str, str]:
    """NumPy's dtype for each column of dates or durations, which says what its whole numbers count."""
    from pyarrow import types

    def dtype(kind: Any) -> str | None:
        if types.is_date(kind):
            return "datetime64[D]" if types.is_date32(kind) else "datetime64[ms]"
        if types.is_timestamp(kind):
            return f"datetime64[{kind.unit}]"
        return f"timedelta64[{kind.unit}]" if types.is_duration(kind) else None

    return {field.name: found for field in schema if (found := dtype(field.type))}


def _labels(feature: Any, key: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    check_nesting("the list of features", len(key))
    match feature:
        case {"_type": "ClassLabel", "names": list(names)}:
            yield key, list(map(str, names))
        case {"_type": str(), "feature": inner} | [inner]:
            yield from _labels(inner, key)
        case {"_type": str()}:
            return
        case dict():
            for name, member in feature.items():
                yield from _labels(member, (*key, name))
