"""Letting TensorDicts through a plain `DataLoader(iterable, batch_size=None)`.

torch's `default_convert` takes a TensorDict for a dict, iterates over its rows in place of its keys, and fails. A
dataset has no say in its loader's conversion, least of all from inside another dataset. So this module changes the
class that applies the conversion. Only items that hold a TensorDict come out differently.
"""

from typing import Any

from tensordict import TensorDictBase
from torch.utils.data import default_collate, default_convert
from torch.utils.data._utils import fetch

from rlhub.errors import UsageError


def _convert(item: Any) -> Any:
    """What `default_convert` gives, with TensorDicts left as they are, also within dicts, lists and tuples."""
    if isinstance(item, TensorDictBase):
        return item
    if type(item) is dict:
        return {key: _convert(value) for key, value in item.items()}
    if type(item) in (list, tuple):
        return [_convert(value) for value in item]
    return default_convert(item)


def let_tensordicts_through(batched: type) -> None:
    """Make the loaders of iterable datasets keep TensorDicts whole, and refuse to batch a `batched` dataset again."""

    def get_collate(fetcher: Any) -> Any:
        collate = vars(fetcher)["collate_fn"]
        return _convert if collate is default_convert else collate

    def set_collate(fetcher: Any, collate: Any) -> None:
        if collate is default_collate and isinstance(getattr(fetcher, "dataset", None), batched):
            raise UsageError(
                "A ReplayBuffer makes whole batches. Use buffer.dataloader(), or give its DataLoader batch_size=None."
            )
        vars(fetcher)["collate_fn"] = collate

    # A property also reaches a pass that has begun, as when a worker imports rlhub inside its dataset's __iter__.
    fetch._IterableDatasetFetcher.collate_fn = property(get_collate, set_collate)  # noqa: SLF001
