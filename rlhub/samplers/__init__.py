"""What a `ReplayBuffer` draws. A sampler holds no state, so one may serve many buffers.

`Uniform`, `Epochs`, `BlockShuffle`, `Prioritized` and your own subclass of `Sampler` or `Weighted` say how often steps
are drawn. The layouts `Slices`, `Offsets` and `Goals` say what is taken around each one; they draw uniformly, unless
given as `over=`.
"""

from rlhub.samplers.base import Draw, Sampler, Uniform
from rlhub.samplers.frequencies import BlockShuffle, Epochs, Prioritized, Weighted
from rlhub.samplers.layouts import Goals, Offsets, Slices

__all__ = [
    "BlockShuffle",
    "Draw",
    "Epochs",
    "Goals",
    "Offsets",
    "Prioritized",
    "Sampler",
    "Slices",
    "Uniform",
    "Weighted",
]
