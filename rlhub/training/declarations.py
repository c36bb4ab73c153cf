"""Checks of what an algorithm's author declared. Each is for a mistake that would otherwise pass in silence."""

import inspect
import typing
from dataclasses import fields
from typing import Any

from torch import Tensor, nn

from rlhub.errors import UsageError
from rlhub.training.algorithm import Algorithm, ParamGroup, target_pairs
from rlhub.training.config import Config, Schedule, is_supported, names_of

TRAINER_ARGUMENTS = {"dataset", "algo", "out", "env", "resume", "overwrite", "preset", "device", "callback"}
TRAINER_ARGUMENTS |= {"tensorboard", "weights", "sampler", "transform", "validation", "init_from", "offline_share"}


def check_class(kind: Any) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UsageError(
            f"An algorithm is a name, FILE.py:CLASS, or a subclass of rlhub.algorithms.Algorithm, not {kind!r:.60}."
        )
    if inspect.isabstract(kind):
        raise UsageError(f"{kind.__name__} lacks the method {', '.join(sorted(kind.__abstractmethods__))}(). Write it.")
    if not kind.action_kinds or not set(kind.action_kinds) <= {"continuous", "discrete"}:
        raise UsageError(f'{kind.__name__}.action_kinds must be a tuple of "continuous", "discrete" or both.')
    _check_config(kind)


def _check_config(kind: type[Algorithm]) -> None:
    config = kind.Config
    if not (isinstance(config, type) and issubclass(config, Config)):
        raise UsageError(f"{kind.__name__}.Config must be a subclass of rlhub.algorithms.Config or ValueConfig.")
    for own in (base for base in config.__mro__ if issubclass(base, Config)):
        annotated = inspect.get_annotations(own)
        if annotated and "__dataclass_fields__" not in vars(own):
            raise UsageError(f"Put @dataclass(frozen=True, kw_only=True) above {own.__name__}, or its fields are lost.")
        for name, value in vars(own).items():
            if name not in annotated and not name.startswith("_") and isinstance(value, int | float | str | tuple):
                raise UsageError(f"{own.__name__}.{name} needs a type annotation, or it is no setting. Give it one.")
    hints = typing.get_type_hints(config, include_extras=True)
    for field in fields(config):
        if field.name in TRAINER_ARGUMENTS or field.name in names_of(Schedule):
            raise UsageError(f"{config.__name__}.{field.name} has the name of one of the trainer's own. Rename it.")
        if not is_supported(hints[field.name]):
            raise UsageError(
                f"{config.__name__}.{field.name} has the type {hints[field.name]}, which a run cannot save. "
                "Use bool, int, float, str, a Literal, a tuple of those, or one of them | None."
            )


def _holds_unknown_state(value: Any, known: set[int]) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    unknown = (member for member in members if id(member) not in known)
    return any(isinstance(m, Tensor) or (isinstance(m, nn.Module) and bool(m.state_dict())) for m in unknown)


def check_state(algorithm: Algorithm) -> None:
    """Whatever torch does not know of would be left out of checkpoints, and shared by stacked seeds."""
    name = type(algorithm).__name__
    known = {id(item) for item in (*algorithm.modules(), *algorithm.parameters(), *algorithm.buffers())}
    for path, module in algorithm.named_modules(prefix=name):
        if type(module).__module__.startswith("torch."):  # Some of torch's own layers keep derived tensors.
            continue
        for attribute, value in vars(module).items():
            if _holds_unknown_state(value, known):
                raise UsageError(
                    f"{path}.{attribute} holds tensors that torch does not track. Make it an nn.Parameter, a buffer "
                    "(register_buffer) or an nn.ModuleList."
                )
    if any(id(target) not in known or id(network) not in known for target, network in target_pairs(algorithm)):
        raise UsageError(f"{name} must keep each network, and what target_of() gives for it, as attributes.")


def checked_groups(algorithm: Algorithm) -> list[tuple[ParamGroup, list[str]]]:
    """Each parameter group, with the names of its trainable parameters."""
    owner, groups = f"{type(algorithm).__name__}.param_groups()", algorithm.param_groups()
    if not isinstance(groups, list | tuple) or not all(isinstance(group, ParamGroup) for group in groups):
        raise UsageError(f"{owner} must return a list of ParamGroup. The trainer makes the optimisers.")
    names, seen, named = {id(p): name for name, p in algorithm.named_parameters()}, set[str](), []
    for group in groups:
        params = [group.params] if isinstance(group.params, Tensor) else list(group.params)
        if any(id(p) not in names for p in params):
            raise UsageError(f"{owner} lists something that is not one of its parameters. Pass module.parameters().")
        own = list(dict.fromkeys(names[id(p)] for p in params if p.requires_grad))
        for name in seen.intersection(own):
            raise UsageError(f"{owner} has {name} in two groups, so it would move twice. Leave it in one.")
        seen.update(own)
        named += [(group, own)] if own else []
    if not named:
        raise UsageError(f"{owner} has no trainable parameter. Keep the networks as attributes of the algorithm.")
    return named
