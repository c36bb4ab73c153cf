"""torch's own random functions, drawn from a `Noise`.

So `torch.randn_like`, `nn.Dropout` and `torch.distributions` in a user's code resume exactly, and stack over seeds.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rlhub.training.noise import Noise


def _shape(sizes: tuple[Any, ...], options: dict[str, Any]) -> tuple[int, ...]:
    sizes = sizes or (options["size"],)
    return tuple(sizes[0]) if isinstance(sizes[0], tuple | list) else sizes


def _rand(noise: Noise, *sizes: Any, dtype: Any = None, **options: Any) -> Tensor:
    return noise.uniform(_shape(sizes, options)).to(dtype or torch.float32)


def _randn(noise: Noise, *sizes: Any, dtype: Any = None, **options: Any) -> Tensor:
    return noise.normal(_shape(sizes, options)).to(dtype or torch.float32)


def _rand_like(noise: Noise, input: Tensor, *, dtype: Any = None, **_: Any) -> Tensor:
    return noise.uniform(input.shape).to(dtype or input.dtype)


def _randn_like(noise: Noise, input: Tensor, *, dtype: Any = None, **_: Any) -> Tensor:
    return noise.normal(input.shape).to(dtype or input.dtype)


def _randint(noise: Noise, *given: Any, dtype: Any = None, **options: Any) -> Tensor:
    *bounds, size = (*given, *(options[name] for name in ("low", "high", "size") if name in options))
    low, high = bounds if len(bounds) == 2 else (0, bounds[0])
    bits = (noise.uniform(size) * 2**23).long() * 2**23 + (noise.uniform(size) * 2**23).long()
    drawn: Tensor = low + bits % (high - low)
    return drawn.to(dtype or torch.int64)


def _randperm(noise: Noise, n: int, **_: Any) -> Tensor:
    return noise.uniform((n,)).argsort(stable=True)


def _normal(noise: Noise, mean: Any, std: Any = 1.0, size: Any = None, **_: Any) -> Tensor:
    if size is None:
        size = torch.broadcast_shapes(*(given.shape for given in (mean, std) if isinstance(given, Tensor)))
    drawn: Tensor = mean + std * noise.normal(size)
    return drawn.detach()


def _bernoulli(noise: Noise, input: Tensor, p: Any = None, **_: Any) -> Tensor:
    return (noise.uniform(input.shape) < (input if p is None else p)).to(input.dtype)


def _multinomial(noise: Noise, input: Tensor, num_samples: int, replacement: bool = False, **_: Any) -> Tensor:
    if replacement:
        return noise.categorical(input[..., None, :].expand(*input.shape[:-1], num_samples, -1))
    return (input / -noise.uniform(input.shape).log()).topk(num_samples).indices


def _dropout(noise: Noise, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or not p:
        return input
    kept = (noise.uniform(input.shape) >= p).to(input.dtype) * (1 / (1 - p) if p < 1 else 0)
    return input.mul_(kept) if inplace else input * kept


def _fill_normal(noise: Noise, tensor: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    return tensor.copy_(mean + std * noise.normal(tensor.shape))


def _fill_uniform(noise: Noise, tensor: Tensor, *bounds: float, **options: Any) -> Tensor:
    low, high = bounds[0] if bounds else options.get("from", 0), bounds[1] if bounds[1:] else options.get("to", 1)
    return tensor.copy_(low + (high - low) * noise.uniform(tensor.shape))


def _fill_bernoulli(noise: Noise, tensor: Tensor, p: Any = 0.5, **_: Any) -> Tensor:
    return tensor.copy_(_bernoulli(noise, tensor, p))


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    torch.rand: _rand,
    torch.randn: _randn,
    torch.rand_like: _rand_like,
    torch.randn_like: _randn_like,
    torch.randint: _randint,
    torch.randperm: _randperm,
    torch.normal: _normal,
    torch.bernoulli: _bernoulli,
    torch.multinomial: _multinomial,
    functional.dropout: _dropout,
    Tensor.bernoulli: _bernoulli,
    Tensor.multinomial: _multinomial,
    Tensor.normal_: _fill_normal,
    Tensor.uniform_: _fill_uniform,
    Tensor.bernoulli_: _fill_bernoulli,
}


class _Replacing(TorchFunctionMode):
    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self._noise, self.was_used = noise, False

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function in _REPLACEMENTS and options.get("generator") is None:
            self.was_used = True
            return _REPLACEMENTS[function](self._noise, *arguments, **options)
        result = function(*arguments, **options)
        if function is torch.empty and result.is_floating_point():
            # Stacked seeds can only fill a tensor that has a copy for each of them.
            return self._noise.uniform(()).new_zeros(result.shape, dtype=result.dtype, device=result.device)
        return result


class TorchRandom:
    """Call it for a context in which torch's random functions draw from a `Noise`.

    That slows every torch function, so it is left out for each `case` of the code that drew nothing the first time.
    """

    def __init__(self) -> None:
        self._draws: dict[Hashable, bool] = {}

    @contextmanager
    def __call__(self, noise: Noise, case: Hashable) -> Iterator[None]:
        # torch.distributions checks its arguments by reading them on the host, unless it is told not to.
        validates = Distribution._validate_args  # noqa: SLF001 - it has a setter and no getter
        Distribution.set_default_validate_args(False)
        try:
            if self._draws.get(case, True):
                with _Replacing(noise) as mode:
                    yield
                self._draws.setdefault(case, mode.was_used)
            else:
                yield
        finally:
            Distribution.set_default_validate_args(validates)


@contextmanager
def generator_seeded_by(key: Tensor) -> Iterator[None]:
    """For random functions that have no replacement. Reading the key makes the host wait for the device."""
    first, second = key.tolist()
    with torch.random.fork_rng(devices=[key.device] if key.is_cuda else []):
        # The CPU's generator takes only the low 32 bits.
        seed = second << 31 ^ first
        torch.default_generator.manual_seed(seed)
        if key.is_cuda:
            torch.cuda.default_generators[key.device.index].manual_seed(seed)
        yield
