"""TensorFlow Datasets' `features.json`, in both of its layouts, as a flat list of leaves."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlhub.core.limits import check_nesting
from rlhub.core.trees import Key

_KINDS_OF_CLASSES = {"Dataset": "sequence", "Scalar": "tensor"}
_DOCUMENTATION = ("pythonClassName", "description", "valueRange")


class Feature(NamedTuple):
    path: Key
    """A name in it may hold a slash."""
    kind: str
    """`tensor`, `image`, or the name of a kind that cannot be read."""
    depth: int
    """How many sequences it lies in. The steps are one."""
    dtype: str = "string"
    shape: tuple[int, ...] = ()
    """Of one value, with -1 where a size is not fixed."""
    encoding: str = "none"
    is_optional: bool = False

    @property
    def key(self) -> str:
        """Its key in an Example."""
        return "/".join(self.path)

    @property
    def is_per_step(self) -> bool:
        return self.path[0] == "steps" and self.depth > 0


def _unwrapped(node: dict[str, Any]) -> tuple[str, Any]:
    """A node's kind and content, as the newer layout has them."""
    if "type" not in node:
        return next(((kind, content) for kind, content in node.items() if kind not in _DOCUMENTATION), ("empty", {}))
    name, content = node["type"].rpartition(".")[2], node["content"]
    kind = _KINDS_OF_CLASSES.get(name, name[:1].lower() + name[1:])
    if node.get("proto_cls"):
        return kind, json.loads(content) if isinstance(content, str) else content
    return kind, {"features": content} if kind == "featuresDict" else content


def _shape(content: dict[str, Any]) -> tuple[int, ...]:
    shape = content.get("shape", ())
    sizes = shape.get("dimensions", ()) if isinstance(shape, dict) else shape
    return tuple(-1 if size is None else int(size) for size in sizes)


def leaves_of(node: dict[str, Any], path: Key = (), depth: int = 0) -> Iterator[Feature]:
    """The leaves under a node, by name: the file's own order changes from one build to the next."""
    check_nesting("features.json", len(path) + depth)
    kind, content = _unwrapped(node)
    match kind:
        case "featuresDict":
            for name, child in sorted(content.get("features", {}).items()):
                yield from leaves_of(child, (*path, name), depth)
        case "sequence":
            yield from leaves_of(content["feature"], path, depth + 1)
        case "tensor":
            encoding, is_optional = (content.get("encoding") or "none").lower(), bool(content.get("optional"))
            yield Feature(path, kind, depth, content["dtype"], _shape(content), encoding, is_optional)
        case "image":
            yield Feature(path, kind, depth, content.get("dtype", "uint8"), _shape(content))
        case "video":
            yield Feature(path, "image", depth + 1, content.get("dtype", "uint8"), _shape(content)[1:])
        case "text":
            yield Feature(path, "tensor", depth)
        case "classLabel":
            yield Feature(path, "tensor", depth, "int64")
        case _:
            yield Feature(path, kind, depth)
