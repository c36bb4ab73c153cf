"""Observations on their way to a device, in pieces. Reading, copying and the network all overlap."""

import functools
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhub.core.threads import read_ahead
from rlhub.core.trees import Key
from rlhub.values.rows import Rows

Piece = dict[Key, Any]
"""Consecutive observations: a tensor for each field of numbers, and an array for each field of text."""

_AHEAD = 2
"""How many pieces may wait for the host to launch their work, and again how many for the device to do it."""


def torch_dtype(rows: Rows) -> torch.dtype:
    return torch.from_numpy(np.empty(0, rows.dtype)).dtype


def _pinned(rows: Rows, part: range) -> Tensor:
    # torch hands out pinned memory again once the copy from it is done, so few blocks are ever allocated.
    out = torch.empty((len(part), *rows.row_shape), dtype=torch_dtype(rows), pin_memory=True)
    rows.read_into(out.numpy(), part.start)
    return out


def _read(fields: Mapping[Key, Rows], part: range, *, pin: bool = False) -> Piece:
    piece: Piece = {}
    for key, rows in fields.items():
        if rows.dtype.hasobject:
            piece[key] = rows.read(part.start, part.stop)
        else:
            piece[key] = _pinned(rows, part) if pin else torch.from_numpy(rows.read(part.start, part.stop))
    return piece


def to_device(values: Tensor, device: torch.device) -> Tensor:
    # Only with CUDA is it safe to let go of the host's memory before the copy is done.
    return values.to(device, non_blocking=device.type == "cuda")


def _sent(piece: Piece, device: torch.device) -> Piece:
    return {key: to_device(values, device) if isinstance(values, Tensor) else values for key, values in piece.items()}


def streamed(fields: Mapping[Key, Rows], parts: Sequence[range], device: torch.device) -> Generator[Piece, None, None]:
    """A piece for each part, which is the caller's own. The memory in use does not grow with their number."""
    if device.type == "cpu":  # A reader would only take a core from the network.
        yield from (_read(fields, part) for part in parts)
    elif device.type == "cuda":
        yield from _through_pinned_memory(fields, parts, device)
    else:
        with closing(read_ahead((_read(fields, part) for part in parts), _AHEAD)) as pieces:
            yield from (_sent(piece, device) for piece in pieces)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, because torch keeps the memory of each stream apart."""
    return torch.cuda.Stream(device)


def _through_pinned_memory(
    fields: Mapping[Key, Rows], parts: Sequence[range], device: torch.device
) -> Generator[Piece, None, None]:
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    used: deque[torch.cuda.Event] = deque()

    def read() -> Generator[Piece, None, None]:
        for part in parts:
            # Or a slow network would let pieces pile up. Only the reader waits, while the device has work queued.
            while len(used) > _AHEAD:
                used.popleft().synchronize()
            yield _read(fields, part, pin=True)

    with closing(read_ahead(read(), _AHEAD)) as pieces:
        for pinned in pieces:
            with torch.cuda.stream(copying):
                piece = _sent(pinned, device)
            computing.wait_stream(copying)
            for values in piece.values():
                if isinstance(values, Tensor):
                    values.record_stream(computing)  # Or the next copy could overwrite it while the network reads it.
            yield piece
            used.append(computing.record_event())
