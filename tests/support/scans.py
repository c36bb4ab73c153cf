"""Checks of the fused scan against the CPU's paths. They run on a GPU, and under Triton's interpreter."""

import itertools

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from rlhub import values
from rlhub.values import numba_loops, torch_scans


def scans(reward, value, next_value, terminated, done, gamma=0.9, lmbda=0.8):
    shared = {"reward": reward, "next_value": next_value, "terminated": terminated, "done": done, "gamma": gamma}
    return (
        values.gae(**shared, value=value, lmbda=lmbda),
        values.td_lambda(**shared, lmbda=lmbda),
        values.return_to_go(reward=reward, done=done, gamma=gamma),
    )


def by_torch(reward, value, next_value, terminated, done, gamma=0.9, lmbda=0.8):
    return (
        torch_scans.gae(reward, value, next_value, terminated, done, gamma, lmbda),
        torch_scans.td_lambda(reward, next_value, terminated, done, gamma, lmbda),
        torch_scans.return_to_go(reward, done, gamma),
    )


def by_loops(inputs, gamma=0.9, lmbda=0.8):
    """In float64, whatever the inputs are."""
    like = inputs[0]
    tensors = (tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs)
    reward, value, following, terminated, done = (
        t.cpu().reshape(-1, like.shape[-1]).contiguous().numpy() for t in tensors
    )
    out = reward[None].repeat(3, 0)
    numba_loops.gae(out[0], reward, value, following, terminated, done, gamma, lmbda)
    numba_loops.td_lambda(out[1], reward, following, terminated, done, gamma, lmbda)
    numba_loops.return_to_go(out[2], reward, done, gamma)
    return tuple(torch.from_numpy(result).reshape(like.shape).to(like) for result in out)


def random_steps(shape, device, *, ends=0.05, dtype=torch.float64):
    """Some terminations are not marked as done, and must stop the recursion all the same."""
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(3, *shape, generator=generator, dtype=torch.float64).to(device, dtype)
    return [*numbers, *(torch.rand(2, *shape, generator=generator) < ends / 2).to(device)]


def assert_same(found, expected, tolerance=1e-11):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def shapes_and_boundaries(device, tile):
    shapes = [(1,), (tile,), (tile + 1,), (9 * tile + 5,), (3, tile), (7, 5), (2, 2, 2 * tile - 1), (tile + 3, 1)]
    for shape, ends in itertools.product(shapes, (0, 0.5 / tile, 0.3)):
        inputs = random_steps(shape, device, ends=ends)
        assert_same(scans(*inputs, 0.9999, 0.999), by_loops(inputs, 0.9999, 0.999))
    for stop in (tile - 1, tile, 2 * tile - 1, 2 * tile):
        inputs = random_steps((5 * tile,), device, ends=0)
        inputs[4][stop] = True
        assert_same(scans(*inputs, 1, 1), by_loops(inputs, 1.0, 1.0))
    for shape in ((0,), (0, 4), (4, 0)):
        assert [result.shape for result in scans(*random_steps(shape, device))] == [shape] * 3


def numbers_that_are_not_needed(device, tile):
    for gamma, lmbda in itertools.product((0.0, 1e-200, 0.9, 1.0), (0.0, 1e-200, 0.7, 1.0)):
        reward, _, next_value, terminated, done = inputs = random_steps((2, tile + 9), device, ends=2 / tile)
        next_value[terminated] = torch.nan
        next_value[0, 3], next_value[1, tile] = torch.inf, torch.nan
        reward[1, 0], reward[0, tile + 2], done[0, tile - 2] = torch.nan, -torch.inf, True
        found, expected = scans(*inputs, gamma, lmbda), by_loops(inputs, gamma, lmbda)
        assert_same(found, expected)
        assert found[2][0, : tile - 1].isfinite().all()


def small_weights(device, tile):
    never = torch.zeros(901, dtype=torch.bool, device=device)
    for dtype, distance, power in ((torch.float64, 900, 900), (torch.float32, 200, 120)):
        reward = torch.zeros(distance + 1, dtype=dtype, device=device)
        reward[-1] = 2.0**power
        found = values.return_to_go(reward=reward, done=never[: distance + 1], gamma=0.5)
        assert_same(found[0].item() * 2.0 ** (distance - power), 1.0)
    reward, _, _, _, done = random_steps((6 * tile,), device, ends=0)
    reward[-1] = torch.inf
    assert values.return_to_go(reward=reward, done=done, gamma=1e-100).isposinf().all()


def dtypes_and_layouts(device, tile):
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.float16, 1e-2), (torch.bfloat16, 1e-1)):
        inputs = random_steps((2, tile + 8), device, dtype=dtype)
        assert_same(scans(*inputs), by_loops(inputs), tolerance)
    inputs = random_steps((4, tile + 4), device)
    flat = [tensor.flatten() for tensor in inputs]
    for layout in (
        [tensor.T for tensor in inputs],
        [tensor[:, ::2] for tensor in inputs],
        [tensor[:1].expand(2, -1) for tensor in inputs],
        [tensor[: 2 * tile] for tensor in flat],
        [tensor[1 : 2 * tile + 1] for tensor in flat],  # The same size, but not aligned.
    ):
        assert_same(scans(*layout), by_loops(layout))


def gradients(device, tile):
    cases = [((5 * tile + 3,), 0, 0.9999, 0.999), ((3, tile + 1), 1 / tile, 1.0, 1.0), ((2, tile), 0.2, 0.9, 0.5)]
    for shape, ends, *settings in [*cases, ((9,), 0.3, 0.0, 0.5), ((9,), 0.3, 0.5, 0.0)]:
        *numbers, terminated, done = random_steps(shape, device, ends=ends)
        numbers[2][terminated] = torch.nan
        weights, numbers = numbers[0].clone(), [number.clone().requires_grad_() for number in numbers]
        expected = by_torch(*numbers, terminated, done, *settings)
        found = scans(*numbers, terminated, done, *settings)
        assert all(result.grad_fn.name() == "_ScanBackward" for result in found)
        terminated.fill_(True), done.fill_(True)  # As when a roll-out's buffers are used again.
        for pair in zip(found, expected, strict=True):
            assert_same(*(torch.autograd.grad(r, numbers, weights, materialize_grads=True) for r in pair), 1e-9)


def gradcheck(device, tile):
    *numbers, terminated, done = random_steps((2, tile // 2 + 3), device, ends=0.2)
    numbers = [number.clone().requires_grad_() for number in numbers]

    def function(*given):
        return scans(*given, terminated, done)

    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, numbers, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, numbers, **options)


def transforms(device, tile):
    reward, *rest = inputs = random_steps((3, 7), device, ends=0.3)
    expected = by_loops(inputs)
    assert_same(torch.func.vmap(scans)(*inputs), expected)
    assert_same(torch.compile(scans, fullgraph=True, backend="aot_eager")(*inputs), expected)
    assert_same(make_fx(lambda *given: scans(*given))(reward + 1, *rest)(*inputs), expected)
    jacobians = torch.func.jacrev(by_torch)(*inputs)
    assert_same(torch.func.jacrev(scans)(*inputs), jacobians)
    assert_same(torch.autograd.functional.jacobian(lambda r: scans(r, *rest), reward, vectorize=True), jacobians)
    with forward_ad.dual_level():
        dual = scans(forward_ad.make_dual(reward.clone(), torch.ones_like(reward)), *rest)[0]
        assert_same(forward_ad.unpack_dual(dual).tangent, jacobians[0].sum((2, 3)))


CHECKS = (
    shapes_and_boundaries,
    numbers_that_are_not_needed,
    small_weights,
    dtypes_and_layouts,
    gradients,
    gradcheck,
    transforms,
)
