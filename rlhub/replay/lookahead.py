"""Telling streamed fields which rows the coming batches need, so that those are fetched while earlier ones are used."""

import os
from dataclasses import replace

import numpy as np

from rlhub.core.episode import INFO, NEXT
from rlhub.core.trees import Array, covers
from rlhub.dataset.columns import Column
from rlhub.dataset.gather import widened
from rlhub.replay.batch_source import BatchSource, Gathered, read_drawn
from rlhub.replay.batch_spec import source_of
from rlhub.replay.index_sampler import BatchChunk, IndexSampler
from rlhub.samplers import BlockShuffle
from rlhub.store.reader import Remote
from rlhub.streaming.quota import cache_limit
from rlhub.streaming.transfers import NOW, transfers_of

# Rows that are announced together can share requests. Two such windows are ahead at most.
_MOST_ROWS, _MOST_BATCHES = 1 << 14, 1 << 10
_BYTES, _BYTES_OF_BLOCKS = 32 << 20, 512 << 20
"""A window's size. Blocks take one request each only if all that are mixed together fit."""
_GROWTH = 4

_Noted = dict[Remote, list[tuple[Array, Array]]]


class _Noting(Column):
    """Reads nothing, and notes which rows were asked for, each with the position of its batch."""

    def __init__(self, column: Column, positions: Array, noted: _Noted) -> None:
        super().__init__(column.leaves, column.layout)
        self._positions, self._noted = positions, noted

    def take(self, rows: Array, episodes: Array) -> Array:
        parts = np.broadcast_to(0 if self.layout.parts is None else self.layout.parts.take(episodes), rows.shape)
        due = np.broadcast_to(widened(self._positions, rows), rows.shape)
        for part, leaf in enumerate(self.leaves):
            if leaf.remote and (here := parts == part).any():
                self._noted.setdefault(leaf.remote, []).append((rows[here], due[here]))
        return rows


class Lookahead:
    """Gathers one consumer's batches. Its window starts small and grows, so that a few batches fetch little."""

    def __init__(self, source: BatchSource, indices: IndexSampler) -> None:
        self._source, self._indices = source, indices
        self._later = source.index_sampler(indices.shard)
        """An index sampler of its own, which may be in the next epoch already."""
        self._reader = source.reader.only(
            [key for key in source.reader.keys if source_of(key) in source.streamed and not covers(NEXT + INFO, key)]
        )
        self._announced, self._window, self._batch_bytes = range(0), 1, 1

    def gather(self, chunk: BatchChunk, stride: int = 1) -> Gathered:
        """`stride` is how far apart this consumer's positions are."""
        position, announced = chunk.position, self._announced
        is_in_turn = bool(announced) and announced.start <= position <= announced.stop and announced.step == stride
        if not is_in_turn or self._source.priorities:  # With priorities, a batch is not known before its turn.
            # All fields at once, or each would wait for its own requests in turn.
            self._announce(range(position, position + stride, stride), is_now=True)
        elif position + self._window * stride >= announced.stop:
            end = max(announced.stop, position + stride) + self._next_window(chunk.batch_size) * stride
            self._announce(range(announced.stop, end, stride), is_now=False)
        misses = (transfers := transfers_of(os.getpid())).misses
        gathered = self._source.gather(self._indices, chunk)
        if transfers.misses > misses:  # An outage or the cache's limit has cost rows, and probably later batches' too.
            self._announced, self._window = range(position, position + stride, stride), 1
        return gathered

    def _next_window(self, batch_size: int) -> int:
        wanted = _BYTES_OF_BLOCKS if isinstance(self._source.settings.sampler, BlockShuffle) else _BYTES
        fitting = min(max(wanted, 2 * self._batch_bytes), cache_limit() // 8) // self._batch_bytes
        return max(1, min(_GROWTH * self._window, fitting, _MOST_ROWS // batch_size, _MOST_BATCHES))

    def _announce(self, positions: range, *, is_now: bool) -> None:
        source, indices = self._source, self._indices if is_now else self._later
        batches = [source.draw(indices, indices.chunk(position, 1)) for position in positions]
        draws = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0] if name != "weights"}
        due = np.repeat([NOW] if is_now else positions, [len(batch["numbers"]) for batch in batches])
        noted: _Noted = {}
        noting = {key: _Noting(source.view.columns[key], due, noted) for key in source.streamed}
        steps = source.valid.steps(draws["numbers"])
        steps.view = replace(source.view, columns=source.view.columns | noting, store=None)
        read_drawn(self._reader, steps, draws)
        size = 0
        for remote, pieces in noted.items():
            rows, when = map(np.concatenate, zip(*pieces, strict=True))
            size += remote.prefetch(rows, when, self)
        self._window, self._batch_bytes = len(positions), size // len(positions) + 1
        self._announced = range(positions.start if is_now else self._announced.start, positions.stop, positions.step)
