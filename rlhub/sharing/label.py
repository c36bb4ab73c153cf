"""What an export says about itself, so that rlhub reads it back without a guess. See docs/store-format.md."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from rlhub.core.spec import Description
from rlhub.core.trees import Key
from rlhub.dataset.view import View
from rlhub.store.tables import EXCHANGE_VERSION

LABEL_FILE = "rlhub-export.json"


def label_of(view: View) -> dict[str, Any]:
    kept = (*(item.name for item in fields(Description)), "provenance", "notes", "skipped_episodes")
    counts = {"version": EXCHANGE_VERSION, "steps": view.size, "episodes": len(view.lengths)}
    return counts | {name: view.about.get(name) for name in kept}


def flat_label(view: View, paths: Mapping[Key, Key]) -> dict[str, Any]:
    """The label of arrays with a row a step. `paths` has the place of each batch key."""
    label = label_of(view) | {"leaves": [{"key": key, "path": path} for key, path in paths.items()]}
    del label["provenance"]
    return label
