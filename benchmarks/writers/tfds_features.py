"""The nodes of a TFDS `features.json`."""

from typing import Any


def tensor(dtype: str, *shape: int, **more: Any) -> dict[str, Any]:
    dimensions = {"dimensions": [str(size) for size in shape]} if shape else {}
    return {"pythonClassName": "Tensor", "tensor": {"shape": dimensions, "dtype": dtype, "encoding": "none", **more}}


def image(dtype: str, *shape: int) -> dict[str, Any]:
    return {"pythonClassName": "Image", "image": {"shape": tensor(dtype, *shape)["tensor"]["shape"], "dtype": dtype}}


def sequence(feature: dict[str, Any]) -> dict[str, Any]:
    return {"pythonClassName": "Sequence", "sequence": {"feature": feature, "length": "-1"}}


def group(**features: Any) -> dict[str, Any]:
    return {"pythonClassName": "FeaturesDict", "featuresDict": {"features": features}}
