"""Whether torch must see each operation. A kernel that reads memory by itself would go behind its back."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Inside `torch.compile`, `torch.func`, a tracer or another dispatch mode, or forward-mode differentiation."""
    # torch has no public way to ask the last four.
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()  # noqa: SLF001
        or forward_ad._current_level >= 0  # noqa: SLF001
        or torch._C._is_tracing()  # noqa: SLF001
        or torch._C._len_torch_dispatch_stack() > 0  # noqa: SLF001
    )


def are_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether these hold their own numbers, unlike fake, sharded or batched tensors."""
    # torch has no public test for a storage.
    return all(type(tensor) in _PLAIN and torch._C._has_storage(tensor) for tensor in tensors)  # noqa: SLF001
