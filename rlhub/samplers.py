"""What a `ReplayBuffer` draws. A sampler holds no state, so one may serve many buffers.

`Uniform`, `Epochs`, `Prioritized` and your own subclass of `Sampler` or `Weighted` say how often steps are drawn.
The layouts `Slices`, `Offsets` and `Goals` say what is taken around each one; they draw uniformly, unless given as
`over=`.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral
from typing import TYPE_CHECKING, Any

from rlhub.core.trees import Array, KeyLike
from rlhub.errors import UsageError, check_count, check_fraction

if TYPE_CHECKING:
    from rlhub.dataset.dataset import Dataset

__all__ = ["Draw", "Epochs", "Goals", "Offsets", "Prioritized", "Sampler", "Slices", "Uniform", "Weighted"]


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
    def shuffled(self) -> Array:
        """The next valid steps of a permutation, which ranks share out and which is renewed when it is used up."""

    @abstractmethod
    def weighted(self, *, beta: float | None = None) -> Array:
        """Valid steps in proportion to the sampler's weights or priorities, with replacement.

        With `beta`, the batch gains `priority_weight`, which is `(least probability / probability) ** beta`.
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
        _check_layout("with_layout", layout)
        other = copy.copy(self)  # Unlike dataclasses.replace, this suits a subclass with any constructor.
        object.__setattr__(other, "over", layout)
        return other

    def __repr__(self) -> str:
        settings = {"over": self.layout} | {name: value for name, value in vars(self).items() if name[0] != "_"}
        return _as_call(self, settings)


def _as_call(sampler: Sampler, settings: Mapping[str, Any]) -> str:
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
        _check_layout("with_layout", layout)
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


@dataclass(frozen=True)
class Slices(SampleLayout):
    """Windows of consecutive steps of one episode, in batches of size (B, length).

    Args:
        length: How many steps a window has. Windows lie wholly inside their episode.
        pad: Let any step start a window. The last step then repeats to fill it, and `mask` is false there.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("pendulum-mixed")
        >>> rlhub.ReplayBuffer(ds, 8, sampler=rlhub.samplers.Slices(32)).sample()["observation"].shape
        torch.Size([8, 32, 3])
    """

    length: int
    _: KW_ONLY
    pad: bool = False

    def __post_init__(self) -> None:
        check_count("The length of a window", self.length)

    @property
    def window(self) -> Slices:
        return self


@dataclass(frozen=True)
class Offsets(SampleLayout):
    """Single steps, with some keys taken at offsets in time: `{"observation": [-1, 0], "action": range(16)}`.

    Those keys gain an axis after the batch's. Beyond an episode its edge repeats, and `mask.<key>` is false.

    Args:
        offsets: For each key or group of keys, the steps to read, counted from the drawn one.

    Example:
        >>> import rlhub
        >>> chunks = rlhub.samplers.Offsets({"action": range(16)})
        >>> batch = rlhub.ReplayBuffer(rlhub.load_dataset("pendulum-mixed"), 8, sampler=chunks).sample()
        >>> batch["action"].shape, batch["mask", "action"].shape
        (torch.Size([8, 16, 1]), torch.Size([8, 16]))
    """

    offsets: Mapping[KeyLike, Iterable[int]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "offsets", _checked_offsets("Offsets", self.offsets))

    @property
    def key_offsets(self) -> Mapping[KeyLike, Iterable[int]]:
        return self.offsets


@dataclass(frozen=True, kw_only=True, repr=False)
class Goals(SampleLayout):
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
        rewards: The reward of a step that is not at its goal, and of one that is.
        offsets: Keys to take at offsets in time, as `Offsets` does. A row has one goal for all its offsets.

    Example:
        >>> import rlhub
        >>> goals = rlhub.samplers.Goals(future=0.8, random=0.2, offsets={"action": range(4)})
        >>> batch = rlhub.ReplayBuffer(rlhub.load_dataset("pendulum-mixed"), 8, sampler=goals).sample()
        >>> batch["goal"].shape, batch["action"].shape
        (torch.Size([8, 3]), torch.Size([8, 4, 1]))
    """

    current: float = 0.0
    future: float = 0.0
    final: float = 0.0
    random: float = 0.0
    geometric: float | None = None
    rewards: tuple[float, float] = (-1.0, 0.0)
    offsets: Mapping[KeyLike, Iterable[int]] | None = field(default=None, hash=False)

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
        if self.offsets is not None:
            object.__setattr__(self, "offsets", _checked_offsets("offsets=", self.offsets))

    @property
    def goals(self) -> Goals:
        return self

    @property
    def key_offsets(self) -> Mapping[KeyLike, Iterable[int]]:
        return self.offsets or {}

    def __repr__(self) -> str:
        settings = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        if self.offsets is None:  # Saved states hold this text, and older ones know no offsets.
            del settings["offsets"]
        return _as_call(self, settings)


def _checked_offsets(name: str, offsets: object) -> dict[KeyLike, tuple[int, ...]]:
    given = offsets if isinstance(offsets, Mapping) else {}
    listed = {key: tuple(steps) if isinstance(steps, Iterable) else () for key, steps in given.items()}
    if not listed or not all(steps and all(isinstance(n, Integral) for n in steps) for steps in listed.values()):
        raise UsageError(f'{name} takes whole numbers by key, such as {{"action": range(8)}}, not {offsets}.')
    return {key: tuple(map(int, steps)) for key, steps in listed.items()}


def _check_layout(name: str, layout: object) -> None:
    if not isinstance(layout, SampleLayout | None):
        raise UsageError(f"{name} takes Slices, Offsets or Goals, not {layout!r}.")


@dataclass(frozen=True, kw_only=True)
class Epochs(Sampler):
    """Every step once, in a new order each epoch. Iterating over the buffer gives one epoch.

    Args:
        drop_last: Leave out an epoch's last batch if it is short.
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
        _check_layout("over=", self.over)

    def choose(self, draw: Draw) -> Any:
        return draw.shuffled()

    def epoch_batches(self, size: int, batch_size: int) -> int:
        return size // batch_size if self.drop_last else math.ceil(size / batch_size)


@dataclass(frozen=True, kw_only=True)
class Prioritized(Sampler):
    """Steps in proportion to `(priority + epsilon) ** alpha`. All start at priority 1.

    Args:
        alpha: How much priorities count. At 0, all steps are equally likely.
        beta: The batch's `priority_weight` is `(least probability / probability) ** beta`, so it is at most 1.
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
        _check_layout("over=", self.over)
        check_fraction("beta", self.beta)
        if not (self.alpha >= 0 and self.epsilon > 0):
            raise UsageError(f"alpha must be at least 0 and epsilon above 0, not {self.alpha} and {self.epsilon}.")
        if self.anneal_batches is not None:
            check_count("anneal_batches", self.anneal_batches)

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
        _check_layout("over=", self.over)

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


def check_sampler(sampler: object) -> None:
    """Refuse what a buffer cannot draw with."""
    if not isinstance(sampler, Sampler) or type(sampler).choose is Sampler.choose:
        raise UsageError(
            "sampler takes one of rlhub.samplers, such as Slices(32), or an instance of your own subclass of "
            f"rlhub.samplers.Weighted, or of one of rlhub.samplers.Sampler that defines choose(); not {sampler!r}."
        )
    _check_layout("over=", sampler.layout)  # A subclass may have skipped the check in its constructor.
