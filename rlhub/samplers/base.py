"""What every sampler is, and what a buffer asks of one."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from rlhub.core.trees import Array, KeyLike
from rlhub.errors import UsageError

if TYPE_CHECKING:
    from rlhub.dataset.dataset import Dataset
    from rlhub.samplers.layouts import Goals, Slices


class Draw(ABC):
    """What a buffer asks of `Sampler.choose`: `count` numbers below `size`, each of which names a valid step.

    A step is valid if the buffer can draw it, as one that starts a whole window. The methods give arrays of shape
    (count,) that depend only on the seed, the rank, the worker and the position, so a sampler that takes all its
    randomness from them resumes exactly. Each call of `random`, `uniform` or `weighted` is independent of the others.

    Example:
        >>> import rlhub
        >>> class Latest(rlhub.samplers.Sampler):
        ...     def choose(self, draw):
        ...         return draw.size - 1 - (10 * draw.random()).astype(int)
        >>> ds = rlhub.load_dataset("pendulum-mixed")
        >>> int(rlhub.ReplayBuffer(ds, sampler=Latest()).sample()["index"].min()) == len(ds) - 10
        True
    """

    __slots__ = ("count", "position", "size")

    count: int
    """How many rows to choose."""
    position: int
    """How many batches came before this one."""
    size: int
    """How many valid steps there are."""

    @property
    @abstractmethod
    def index(self) -> Array:
        """The dataset's `index` of each valid step, in rising order, of shape (size,)."""

    @abstractmethod
    def random(self) -> Array:
        """Floats that are uniform in [0, 1)."""

    @abstractmethod
    def uniform(self) -> Array:
        """Valid steps, all equally likely, with replacement."""

    @abstractmethod
    def shuffled(self, *, block_size: int = 1, blocks_at_once: int = 1) -> Array:
        """The next valid steps of a permutation, which ranks share out and which is renewed when it is used up.

        With a `block_size` above 1, it is the permutation that `BlockShuffle` describes.
        """

    @abstractmethod
    def weighted(self, *, beta: float | None = None) -> Array:
        """Valid steps in proportion to the sampler's weights or priorities, with replacement.

        With `beta`, the batch gains `priority_weight`, as `Prioritized` describes it.
        """


class Sampler:
    """The base of all samplers. Your own overrides `choose`, or subclasses `Weighted` and gives weights.

    The buffer asks a sampler only what is listed here. An attribute `over` that holds a layout gives it that layout.
    Its `repr` is what a saved state is checked against, and by default shows its public attributes.

    Example:
        >>> import rlhub
        >>> class Curriculum(rlhub.samplers.Sampler):
        ...     def choose(self, draw):
        ...         known = min(100 * (draw.position + 1), draw.size)
        ...         return (known * draw.random()).astype(int)
        >>> buffer = rlhub.ReplayBuffer(rlhub.load_dataset("pendulum-mixed"), sampler=Curriculum())
        >>> bool(buffer.sample()["index"].max() < 100)
        True
    """

    def choose(self, draw: Draw) -> Any:
        """An integer array of shape (draw.count,), with the valid step that each row of a batch takes.

        It is called for each batch, and with the buffer's `weights=` for each dataset's rows of it. Calls may come
        early, twice or in another process, so the answer must depend only on `draw`.
        """
        raise NotImplementedError

    def epoch_batches(self, size: int, batch_size: int) -> int | None:
        """How many batches make an epoch of `size` valid steps, or None if the sampler is endless."""
        return None

    @property
    def weight_function(self) -> Callable[[Dataset], Any] | None:
        """What gives `Draw.weighted` fixed weights for a dataset, as `Weighted.weights` does, or None."""
        return None

    @property
    def priority_scaling(self) -> tuple[float, float] | None:
        """`(epsilon, alpha)` if `Draw.weighted` goes by `(priority + epsilon) ** alpha`, or None without priorities."""
        return None

    @property
    def layout(self) -> SampleLayout | None:
        """The `Slices`, `Offsets` or `Goals` that it draws, or None for single steps."""
        return getattr(self, "over", None)

    def with_layout(self, layout: SampleLayout | None) -> Sampler:
        """A sampler that draws steps as often as this one, with another layout."""
        check_layout("with_layout", layout)
        other = copy.copy(self)  # Unlike dataclasses.replace, this suits a subclass with any constructor.
        object.__setattr__(other, "over", layout)
        return other

    def __repr__(self) -> str:
        settings = {"over": self.layout} | {name: value for name, value in vars(self).items() if name[0] != "_"}
        return as_call(self, settings)


def as_call(sampler: Sampler, settings: Mapping[str, Any]) -> str:
    return f"{type(sampler).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"


@dataclass(frozen=True)
class Uniform(Sampler):
    """Single steps, all equally likely, with replacement. It is a buffer's default.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("pendulum-mixed")
        >>> rlhub.ReplayBuffer(ds, 32, sampler=rlhub.samplers.Uniform()).sample()["observation"].shape
        torch.Size([32, 3])
    """

    def choose(self, draw: Draw) -> Any:
        return draw.uniform()

    def with_layout(self, layout: SampleLayout | None) -> Sampler:
        if type(self).choose is not Uniform.choose:  # A bare layout would lose a subclass's rule.
            return super().with_layout(layout)
        check_layout("with_layout", layout)
        return self if layout is None else layout


class SampleLayout(Sampler):
    """What is taken around a drawn step. The gather asks for three parts, and a layout gives those that it has."""

    @property
    def window(self) -> Slices | None:
        """The window of consecutive steps that a drawn step starts, if any."""
        return None

    @property
    def key_offsets(self) -> Mapping[KeyLike, Iterable[int]]:
        """The offsets in time at which some keys are read."""
        return {}

    @property
    def goals(self) -> Goals | None:
        """How steps are relabelled with goals, if they are."""
        return None

    @property
    def layout(self) -> SampleLayout:
        return self

    def choose(self, draw: Draw) -> Any:
        return draw.uniform()

    def with_layout(self, layout: SampleLayout | None) -> Sampler:
        return Uniform().with_layout(layout)


def is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def check_layout(name: str, layout: object) -> None:
    if not isinstance(layout, SampleLayout | None):
        raise UsageError(f"{name} takes Slices, Offsets or Goals, not {layout!r}.")


def check_sampler(sampler: object) -> None:
    """Refuse what a buffer cannot draw with."""
    if not isinstance(sampler, Sampler) or type(sampler).choose is Sampler.choose:
        raise UsageError(
            "sampler takes one of rlhub.samplers, such as Slices(32), or an instance of your own subclass of "
            f"rlhub.samplers.Weighted, or of one of rlhub.samplers.Sampler that defines choose(); not {sampler!r}."
        )
    check_layout("over=", sampler.layout)  # A subclass may have skipped the check in its constructor.
