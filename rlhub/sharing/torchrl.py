"""TorchRL's form: one memory-mapped TensorDict with a row a transition, as its datasets are stored."""

from pathlib import Path

from rlhub.core.progress import progress_bar
from rlhub.dataset.gather import all_keys, row_bytes, scan
from rlhub.dataset.view import View
from rlhub.sharing.lossy import listed, note_description, with_next_observations
from rlhub.store.disk import check_free_space
from rlhub.store.names import Paths

_OWN_KEYS = (("index",), ("step",), ("next", "last"), ("next", "valid"))


def write_torchrl(view: View, folder: Path) -> list[str]:
    from rlhub.dataset.tensors import tensordict_of

    losses: list[str] = []
    note_description(view, "TorchRL", losses)
    view = with_next_observations(view, "TorchRL", losses)
    first = next(scan(view, [], most=1))
    keys = [key for key in all_keys(view) if key not in _OWN_KEYS]
    if text := [key for key in keys if first.read(key).dtype.hasobject]:
        losses.append(f"A memory-mapped TensorDict holds no text or bytes. Left out: {listed(text)}.")
    paths = Paths()
    names = {key: paths.of(key) for key in keys if key not in text}
    if renamed := [key for key, name in names.items() if name != key]:
        losses.append(f"These names are escaped, since they become file names: {listed(renamed)}.")
    # Writing through a memory map to a full disk kills the process, so the room is checked first.
    check_free_space(folder, view.size * row_bytes(view, names), "The export")
    rows = tensordict_of({name: first.read(key) for key, name in names.items()}, (1,))
    stored = rows.expand(view.size).memmap_like(str(folder))
    with progress_bar("Exporting", view.size, "step") as bar:
        for steps in scan(view, names):
            batch = tensordict_of({name: steps.read(key) for key, name in names.items()}, steps.index.shape)
            stored[int(steps.index[0]) : int(steps.index[-1]) + 1].update_(batch)
            bar.update(len(steps.index))
    return losses
