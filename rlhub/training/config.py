"""Settings: frozen and typed, and checked before anything runs."""

import json
import math
import sys
import types
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any, Literal, TypeVar, cast

from rlhub.errors import UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class Range:
    words: str
    low: float
    high: float = math.inf


Count = Annotated[int, Range("at least 1", 1)]
Natural = Annotated[int, Range("at least 0", 0)]
Positive = Annotated[float, Range("above 0", 1e-300)]
NotNegative = Annotated[float, Range("at least 0", 0)]
Fraction = Annotated[float, Range("from 0 to 1", 0, 1)]
Share = Annotated[float, Range("above 0 and at most 1", 1e-300, 1)]
Sizes = tuple[Count, ...]
EncoderFactory = Callable[[Any], Any]
"""From the Gymnasium space of the scaled observations to a new module that gives a vector of features for each."""

SIMULATOR_TIMEOUT = 60.0

CUSTOM = "custom"
"""Stands for a function among the saved settings."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings that every algorithm has. An algorithm's own are the fields of a subclass.

    Example:
        >>> from dataclasses import dataclass
        >>> from rlhub.algorithms import Config, Positive
        >>> @dataclass(frozen=True, kw_only=True)
        ... class MyConfig(Config):
        ...     temperature: Positive = 0.5
        >>> MyConfig().temperature, MyConfig().batch_size
        (0.5, 256)
    """

    batch_size: Count = 256
    """Of one update, over all ranks."""
    hidden_sizes: Sizes = (256, 256)
    learning_rate: Positive = 3e-4
    encoder: Literal["auto", "mlp", "impala", "nature", "resnet18"] | EncoderFactory = "auto"
    """A function that makes one, or a name. For frames, `auto` is IMPALA up to 64 pixels, and the Nature CNN above."""
    pixel_scale: Positive = 1 / 255
    normalize_observations: bool | Literal["minmax"] = True
    """Standardise them, or with `minmax` bring the data's extremes to -1 and 1."""
    impute: bool | Literal["mean", "median"] = False
    """Fill NaN in the inputs with this value of the training data, and show the networks where. True is the mean."""
    info_inputs: tuple[str, ...] = ()
    """Fields that the networks see beside the observation: text, numbers, or with `NAME:category` categories."""
    frame_stack: Count = 1
    random_shift: Natural = 0
    crop: Share = 1.0
    """The share of a frame's height and width that a CNN sees: anywhere in training, and the centre when acting."""
    gamma: Fraction = 0.99
    weight_decay: NotNegative = 0.0
    """Decoupled, as in AdamW."""
    max_grad_norm: Positive | None = None
    """Scale each parameter group's gradient down to this norm."""
    warmup_steps: Natural = 0
    """Raise the learning rates linearly over this many updates."""
    ema_decay: Fraction | None = None
    """Act with an exponential moving average of the weights."""


@dataclass(frozen=True, kw_only=True)
class ValueConfig(Config):
    """The settings of an algorithm that learns values from rewards. It trains on `reward_scale * r + reward_shift`."""

    n_step: Count = 1
    reward_scale: float = 1.0
    reward_shift: float = 0.0
    return_range: Positive | None = None
    """Also scale rewards so that the best and the worst episode's returns lie this far apart."""
    target_rate: Fraction = 0.005
    target_every: Count = 1
    """Targets move by `target_rate` once in this many updates."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The settings of a run's length, logs, evaluations and speed, whatever its algorithm."""

    steps: Count | None = None
    epochs: Count | None = None
    seed: Natural = 0
    log_every: Count = 1000
    checkpoint_every: Count = 10_000
    eval_every: Count | None = None
    """By default each epoch, or a tenth of `steps` but at least 1,000."""
    eval_episodes: Natural = 10
    validate_every: Count | None = None
    """By default `eval_every` if that is given, each epoch, or 10 to 100 times in the run."""
    monitor: str | None = None
    """The metric that picks the best checkpoint and that `patience` watches."""
    patience: Count | None = None
    """Stop after this many evaluations without a gain above `min_gain`."""
    min_gain: NotNegative = 0.0
    action_scale: Positive = 1.0
    """The environment takes this many times the data's action."""
    simulator_timeout: Annotated[float, Range("from 0.001 to a million", 0.001, 1e6)] | None = SIMULATOR_TIMEOUT
    """The seconds after which a reset or a step counts as hung. Making a simulator may take five times as long."""
    isolate_simulator: bool | None = None
    """Run the simulator in a process of its own. By default on Linux, unless `env` holds objects of the user's."""
    compile: bool | None = None
    """By default, long runs are compiled."""
    device_sampling: bool | None = None
    """Keep the data on the device, and gather batches inside the update. By default, where the data fits."""
    cuda_graphs: bool = True
    updates_per_graph: Count = 50
    tf32: bool = True
    """Use TensorFloat-32 for matrix products and convolutions on a GPU."""
    bfloat16: bool | None = None
    """Run the built-in convolutions in bfloat16. By default, on a GPU that has it."""


def names_of(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


def as_json(settings: Any) -> dict[str, Any]:
    """The values of a settings class, as a run folder keeps them."""
    values = {name: getattr(settings, name) for name in names_of(settings)}
    return {name: CUSTOM if callable(value) else value for name, value in values.items()}


def build(kind: type[T], given: Mapping[str, Any]) -> T:
    """A settings class from the given values that are its own. Text is parsed, as the command line has only that."""
    hints = typing.get_type_hints(kind, include_extras=True)
    values = {}
    for field in fields(kind):  # type: ignore[arg-type]
        name = field.name
        if name in given:
            try:
                values[name] = _converted(given[name], hints[name])
            except ValueError as error:
                raise UsageError(f"The setting {name} must be {error}, not {given[name]!r}.") from None
        elif field.default is MISSING and field.default_factory is MISSING:
            raise UsageError(f"The setting {name} has no default. Give it, as {name}=VALUE.")
    return kind(**values)


def is_supported(hint: Any) -> bool:
    """Whether a setting of this type can be typed on a command line, and saved as JSON."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return all(option is types.NoneType or option == EncoderFactory or is_supported(option) for option in arguments)
    if origin is Annotated:
        return is_supported(arguments[0])
    if origin is tuple:
        return all(item is ... or is_supported(item) for item in arguments)
    return origin is Literal or hint in (bool, int, float, str)


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower().replace("none", "null").replace("_", ""))
    except ValueError:
        return value


def _converted(value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, or a ValueError whose text says what it should be."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _one_of(value, arguments)
    if origin is Literal:
        for choice in arguments if isinstance(value, Hashable) else ():
            if value == choice or _parsed(value) == choice:
                return choice
        raise ValueError(f"one of {', '.join(map(str, arguments))}")
    if origin is Annotated:
        converted, limits = _converted(value, arguments[0]), arguments[1]
        if isinstance(limits, Range) and not limits.low <= converted <= limits.high:
            raise ValueError(limits.words)
        return converted
    if origin is tuple:
        return _tuple_of(value, arguments)
    if hint == EncoderFactory:
        if not callable(value):
            raise ValueError("a function")
        return value
    if hint is str:
        if not isinstance(value, str):
            raise ValueError("text")
        return value
    return _number(_parsed(value), hint)


def _one_of(value: Any, options: Sequence[Any]) -> Any:
    if types.NoneType in options and _parsed(value) is None:
        return None
    complaints = []
    for option in options:
        if option is not types.NoneType:
            try:
                return _converted(value, option)
            except ValueError as error:
                complaints.append(str(error))
    raise ValueError(", or ".join(complaints))


def _tuple_of(value: Any, hints: Sequence[Any]) -> tuple[Any, ...]:
    items = [item.strip() for item in value.strip("()[] ").split(",") if item] if isinstance(value, str) else value
    are_names = tuple(hints) == (str, ...)
    if not isinstance(items, Sequence) or isinstance(items, bytes) or not (items or are_names):
        raise ValueError('names, such as ("task",)' if are_names else "one or more values, such as (256, 256)")
    if hints[-1] is ...:
        hints = [hints[0]] * len(items)
    if len(items) != len(hints):
        raise ValueError(f"{len(hints)} values")
    return tuple(map(_converted, items, hints))


def _number(value: Any, hint: Any) -> Any:
    if hint is bool or isinstance(value, bool):
        if hint is not bool or not isinstance(value, bool):
            raise ValueError("true or false" if hint is bool else "a number")
        return value
    if not isinstance(value, Real) or not abs(cast(float, value)) <= sys.float_info.max:
        raise ValueError("a finite number")
    if hint is int and not abs(cast(float, value)) < 2**64:
        raise ValueError("a whole number below 2**64")
    if hint is int and not isinstance(value, Integral) and not float(value).is_integer():
        raise ValueError("a whole number")
    return hint(value)
