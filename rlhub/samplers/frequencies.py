"""The samplers that say how often each step is drawn.

A buffer asks this package's `choose` methods for many batches at once, so each must give the same rows either way.
"""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlhub.errors import UsageError, check_count, check_flag, check_fraction
from rlhub.samplers.base import Draw, SampleLayout, Sampler, check_layout, is_finite

if TYPE_CHECKING:
    from rlhub.dataset.dataset import Dataset


@dataclass(frozen=True, kw_only=True)
class Epochs(Sampler):
    """Every valid step once, in a new order each epoch. Iterating over the buffer gives one epoch.

    Ranks share out the steps, and all get the same number of batches. For that, a rank with a step fewer may split
    its last batch in two, or with a `batch_size` of 1 repeat a step. With the buffer's `weights`, an epoch lasts
    until every dataset has given each of its steps, and those that finish sooner go round again.

    Args:
        drop_last: Leave out an epoch's last batch if it is short, and the steps that not all ranks have a match for.
        over: The layout to draw. By default, single steps.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("pendulum-mixed").select([0])
        >>> [len(batch) for batch in rlhub.ReplayBuffer(ds, 128, sampler=rlhub.samplers.Epochs())]
        [128, 72]
    """

    drop_last: bool = False
    over: SampleLayout | None = None

    def __post_init__(self) -> None:
        check_layout("over=", self.over)
        check_flag("drop_last", self.drop_last)

    def choose(self, draw: Draw) -> Any:
        return draw.shuffled()

    def epoch_batches(self, size: int, batch_size: int) -> int:
        return size // batch_size if self.drop_last else -(-size // batch_size)


@dataclass(frozen=True, kw_only=True)
class BlockShuffle(Epochs):
    """`Epochs` that shuffles blocks of consecutive steps, and then the steps of several blocks among each other.

    A stream then needs about one request for each block, and not one for each step. In return a batch holds steps of
    only a few blocks. Each rank gets blocks of its own.

    Args:
        block_size: How many consecutive valid steps make a block.
        blocks_at_once: How many blocks have their steps shuffled together.
        drop_last: Leave out an epoch's last batch if it is short, and the steps that not all ranks have a match for.
        over: The layout to draw. By default, single steps.

    Example:
        >>> import rlhub
        >>> sampler = rlhub.samplers.BlockShuffle(block_size=50, blocks_at_once=4)
        >>> batch = rlhub.ReplayBuffer(rlhub.load_dataset("pendulum-mixed"), 100, sampler=sampler).sample()
        >>> len((batch["index"] // 50).unique())
        4
    """

    block_size: int = 128
    blocks_at_once: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("block_size", self.block_size)
        check_count("blocks_at_once", self.blocks_at_once)

    def choose(self, draw: Draw) -> Any:
        return draw.shuffled(block_size=self.block_size, blocks_at_once=self.blocks_at_once)


@dataclass(frozen=True, kw_only=True)
class Prioritized(Sampler):
    """Valid steps in proportion to `(priority + epsilon) ** alpha`, with replacement. All start at priority 1.

    With the buffer's `weights`, each dataset keeps its share of the rows, and priorities choose only within it.

    Args:
        alpha: How much priorities count. At 0, they do not.
        beta: A row's `priority_weight` is `(probability without priorities / probability) ** beta`, divided by the
            largest such value of all valid steps. Without `weights`, that is `(least probability / probability) **
            beta`, as in Schaul et al., arXiv:1511.05952.
        epsilon: What is added to each priority, so that every step can be drawn.
        anneal_batches: Raise beta linearly to 1 over this many batches.
        over: The layout to draw. By default, single steps.

    Example:
        >>> import rlhub
        >>> buffer = rlhub.ReplayBuffer(rlhub.load_dataset("pendulum-mixed"), 8, sampler=rlhub.samplers.Prioritized())
        >>> batch = buffer.sample()
        >>> buffer.update_priority(batch["index"], batch["next", "reward"].abs())
        >>> batch["priority_weight"].shape
        torch.Size([8])
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-8
    anneal_batches: int | None = None
    over: SampleLayout | None = None

    def __post_init__(self) -> None:
        check_layout("over=", self.over)
        check_fraction("beta", self.beta)
        if not (is_finite(self.alpha) and is_finite(self.epsilon) and self.alpha >= 0 and self.epsilon > 0):
            raise UsageError(f"alpha must be at least 0 and epsilon above 0, not {self.alpha!r} and {self.epsilon!r}.")
        if self.alpha * math.log10(1 + self.epsilon) > 250:
            raise UsageError(f"(1 + epsilon) ** alpha is too large to add up. Lower alpha from {self.alpha}.")
        if self.anneal_batches is not None:
            check_count("anneal_batches", self.anneal_batches)
            if self.beta == 1:
                warnings.warn("anneal_batches has no effect, since beta is 1 already. Leave it out.", stacklevel=3)

    @property
    def priority_scaling(self) -> tuple[float, float]:
        return self.epsilon, self.alpha

    def choose(self, draw: Draw) -> Any:
        annealed = min(1, draw.position / self.anneal_batches) if self.anneal_batches else 0
        return draw.weighted(beta=self.beta + (1 - self.beta) * annealed)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Weighted(Sampler, ABC):
    """A base for your own sampler, which draws steps in proportion to its `weights`, with replacement.

    A subclass is a frozen dataclass, or a plain class whose constructor passes `over=` on to this one. Its `repr`
    is what a saved state is checked against, and by default shows its public attributes.

    Args:
        over: The layout to draw. By default, single steps.

    Example:
        >>> import rlhub
        >>> class Best(rlhub.samplers.Weighted):
        ...     def weights(self, dataset):
        ...         return dataset.episodes["return"] == dataset.episodes["return"].max()
        >>> buffer = rlhub.ReplayBuffer(rlhub.load_dataset("pendulum-mixed"), sampler=Best(), keys=["episode"])
        >>> len(buffer.sample()["episode"].unique())
        1
    """

    over: SampleLayout | None = None

    def __post_init__(self) -> None:
        check_layout("over=", self.over)

    @property
    def weight_function(self) -> Callable[[Dataset], Any]:
        return self.weights

    def choose(self, draw: Draw) -> Any:
        return draw.weighted()

    @abstractmethod
    def weights(self, dataset: Dataset) -> Any:
        """An array or tensor with a weight for each step, or one for each episode that all its steps get.

        Weights are finite and not negative, and a window has its first step's. A buffer asks once, with the
        concatenation of its datasets. Workers and resumed runs ask again, and must get the same answer.
        """
