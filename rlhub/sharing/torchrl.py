"""TorchRL's form: one memory-mapped TensorDict with a row a transition, as its datasets are stored.

The files are appended to, since writing through a memory map to a full disk kills the process.
"""

from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.episode import NEXT
from rlhub.core.progress import progress_bar
from rlhub.core.trees import Key, nest
from rlhub.dataset.gather import all_keys, scan
from rlhub.dataset.view import View
from rlhub.sharing.label import LABEL_FILE, flat_label
from rlhub.sharing.lossy import note_description, note_renamed, with_next_observations, without
from rlhub.store.manifest import write_json
from rlhub.store.names import Paths

_OWN_KEYS = (("index",), ("step",), ("next", "last"))


def is_torchrl(path: Path) -> bool:
    return (path / "next" / "meta.json").is_file()


def _paths(view: View, losses: list[str]) -> dict[Key, Key]:
    """The place in the folder of each batch key."""
    paths, added = Paths(), set(view.added_keys)
    keys = [key for key in all_keys(view) if key not in _OWN_KEYS]
    if view.final_known.all():
        keys.remove((*NEXT, "valid"))
    # Of two names that differ only in case, the first keeps its spelling, and that must be TorchRL's own.
    names = {key: paths.of(key) for key in sorted(keys, key=added.__contains__)}
    names |= {key: NEXT + names[key[1:]] for key in keys if key[:1] == NEXT and key[1:] in names}
    note_renamed({key: names[key] for key in keys if key[:1] != NEXT}, "Names become file names", losses)
    return {key: names[key] for key in keys}


def _write_metadata(folder: Path, group: dict[str, Any], steps: int) -> None:
    """One `meta.json` for each folder, as `TensorDict.load_memmap` reads them."""
    metadata: dict[str, Any] = {"shape": [steps], "device": "cpu", "_type": "<class 'tensordict._td.TensorDict'>"}
    folder.mkdir(exist_ok=True)
    for name, child in group.items():
        if isinstance(child, dict):
            metadata[name] = {"type": "TensorDict"}
            _write_metadata(folder / name, child, steps)
        else:
            shape = [steps, *child.shape[1:]]
            metadata[name] = {"dtype": f"torch.{child.dtype.name}", "shape": shape, "device": "cpu", "is_nested": False}
    write_json(folder / "meta.json", metadata)


def write_torchrl(view: View, folder: Path) -> list[str]:
    losses: list[str] = []
    text = [key for key, column in view.columns.items() if column.dtype.hasobject]
    view = without(view, text, "A memory-mapped TensorDict holds no text or bytes.", losses)
    view = with_next_observations(view, "TorchRL", losses)
    note_description(view, "TorchRL", LABEL_FILE, losses)
    paths, first = _paths(view, losses), next(scan(view, [], most=1))
    _write_metadata(folder, nest({path: first.read(key) for key, path in paths.items()}), view.size)
    write_json(folder / LABEL_FILE, flat_label(view, paths))
    with progress_bar("Exporting", view.size, "step") as bar:
        for steps in scan(view, paths):
            for key, path in paths.items():
                if (values := steps.read(key)).size:  # tensordict expects no file for an array without elements.
                    with (folder / f"{'/'.join(path)}.memmap").open("ab") as file:
                        file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
            bar.update(len(steps.index))
    return losses
