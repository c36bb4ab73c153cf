"""What a `ReplayBuffer` draws. A sampler is only a description, and one may serve many buffers.

`Uniform`, `Epochs`, `Prioritized` and your own subclass of `Weighted` say how often steps are drawn. The layouts
`Slices`, `Offsets` and `Goals` say what is taken around each one; they draw uniformly, unless given as `over=`.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from rlhub.core.trees import KeyLike
from rlhub.errors import UsageError, check_count, check_fraction

if TYPE_CHECKING:
    from rlhub.dataset.dataset import Dataset

__all__ = ["Epochs", "Goals", "Offsets", "Prioritized", "Sampler", "Slices", "Uniform", "Weighted"]


class Sampler:
    """What all samplers have. To write your own, subclass `Weighted`."""

    @property
    def layout(self) -> Shape | None:
        """The `Slices`, `Offsets` or `Goals` that it draws, or None for single steps."""
        if isinstance(self, _TakesOver):
            return self.over
        return self if isinstance(self, Shape) else None

    def with_layout(self, layout: Shape | None) -> Sampler:
        """A sampler that draws steps as often as this one, with another layout."""
        _check_layout("with_layout", layout)
        if not isinstance(self, _TakesOver):
            return Uniform() if layout is None else layout
        other = copy.copy(self)  # Unlike dataclasses.replace, this suits a subclass with any constructor.
        object.__setattr__(other, "over", layout)
        return other


@dataclass(frozen=True)
class Uniform(Sampler):
    """Single steps, all equally likely, with replacement."""


@dataclass(frozen=True)
class Slices(Sampler):
    """Windows of consecutive steps of one episode, in batches of size (B, length).

    Windows lie wholly inside their episode. With `pad`, any step may start one: the last step then repeats
    to fill it, and `mask` is false there.
    """

    length: int
    _: KW_ONLY
    pad: bool = False

    def __post_init__(self) -> None:
        check_count("The length of a window", self.length)


@dataclass(frozen=True)
class Offsets(Sampler):
    """Single steps, with some keys taken at offsets in time: `{"observation": [-1, 0], "action": range(16)}`.

    Those keys gain an axis after the batch's. Beyond an episode its edge repeats, and `mask.<key>` is false.
    """

    offsets: Mapping[KeyLike, Iterable[int]]

    def __post_init__(self) -> None:
        given = self.offsets if isinstance(self.offsets, Mapping) else {}
        listed = {key: tuple(steps) if isinstance(steps, Iterable) else () for key, steps in given.items()}
        if not listed or not all(steps and all(isinstance(n, Integral) for n in steps) for steps in listed.values()):
            raise UsageError(f'Offsets takes whole numbers by key, such as {{"action": range(8)}}, not {self.offsets}.')
        object.__setattr__(self, "offsets", {key: tuple(map(int, steps)) for key, steps in listed.items()})


@dataclass(frozen=True, kw_only=True)
class Goals(Sampler):
    """Single steps with a `goal`: the observation at the step `goal_index`.

    A step whose own observation is its goal gets `rewards[1]` and is terminated. Any other gets `rewards[0]`
    and is not, whatever the data's own rewards and terminations are.

    Args:
        current: The share of goals that are the step itself. Shares not given are 0; with none given, they
            are 0.2 current, 0.5 future and 0.3 random.
        future: The share from later in the episode.
        final: The share that are the episode's last step.
        random: The share from anywhere in the dataset.
        geometric: Draw future goals k steps ahead in proportion to `geometric ** k`, and not uniformly.
    """

    current: float = 0.0
    future: float = 0.0
    final: float = 0.0
    random: float = 0.0
    geometric: float | None = None
    rewards: tuple[float, float] = (-1.0, 0.0)

    def __post_init__(self) -> None:
        names = ("current", "future", "final", "random")
        total = sum(check_fraction(name, getattr(self, name)) for name in names)
        if total == 0:
            for name, share in zip(names, (0.2, 0.5, 0.0, 0.3), strict=True):
                object.__setattr__(self, name, share)
        elif not math.isclose(total, 1, abs_tol=1e-6):
            raise UsageError(f"The shares of current, future, final and random goals add up to {total:g}, not 1.")
        if self.geometric is not None and check_fraction("geometric", self.geometric) in (0, 1):
            raise UsageError(f"geometric is a discount strictly between 0 and 1, such as 0.99, not {self.geometric}.")


Shape: TypeAlias = Slices | Offsets | Goals


def _check_layout(name: str, layout: object) -> None:
    if not isinstance(layout, Shape | None):
        raise UsageError(f"{name} takes Slices, Offsets or Goals, not {layout!r}.")


@dataclass(frozen=True, kw_only=True)
class Epochs(Sampler):
    """Every step once, in a new order each epoch. Iterating over the buffer gives one epoch."""

    drop_last: bool = False
    """Leave out an epoch's last batch if it is short."""
    over: Shape | None = None

    def __post_init__(self) -> None:
        _check_layout("over=", self.over)


@dataclass(frozen=True, kw_only=True)
class Prioritized(Sampler):
    """Steps in proportion to `(priority + epsilon) ** alpha`. All start at priority 1.

    `priority_weight` is `(least probability / probability) ** beta`, so it is at most 1.
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-8
    anneal_batches: int | None = None
    """Raise beta linearly to 1 over this many batches."""
    over: Shape | None = None

    def __post_init__(self) -> None:
        _check_layout("over=", self.over)
        check_fraction("beta", self.beta)
        if not (self.alpha >= 0 and self.epsilon > 0):
            raise UsageError(f"alpha must be at least 0 and epsilon above 0, not {self.alpha} and {self.epsilon}.")
        if self.anneal_batches is not None:
            check_count("anneal_batches", self.anneal_batches)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Weighted(Sampler, ABC):
    """The base of your own sampler: steps in proportion to its `weights`, with replacement.

    A subclass is a frozen dataclass, or a plain class whose constructor passes `over=` on to this one. Its `repr`
    is what a saved state is checked against, and by default shows its public attributes.
    """

    over: Shape | None = None

    def __post_init__(self) -> None:
        _check_layout("over=", self.over)

    def __repr__(self) -> str:
        settings = {"over": self.over} | {name: value for name, value in vars(self).items() if name[0] != "_"}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"

    @abstractmethod
    def weights(self, dataset: Dataset) -> Any:
        """An array or tensor with a weight for each step, or one for each episode that all its steps get.

        Weights are finite and not negative, and a window has its first step's. A buffer asks once, with the
        concatenation of its datasets. Workers and resumed runs ask again, and must get the same answer.
        """


_TakesOver: TypeAlias = Epochs | Prioritized | Weighted


def check_sampler(sampler: object) -> None:
    if not isinstance(sampler, Uniform | Shape | _TakesOver):
        raise UsageError(
            f"sampler takes one of rlhub.samplers, such as Slices(32), or an instance of your own subclass of "
            f"rlhub.samplers.Weighted, not {sampler!r}."
        )
    _check_layout("over=", sampler.layout)  # A subclass may have skipped the check in its constructor.
