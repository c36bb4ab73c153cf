import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import rlhub
from rlhub.replay.buffer import with_seed
from rlhub.replay.device_gather import DeviceGather, draws

from support.gathers import CASES, as_rows, assert_same_batch, rich_dataset, sampled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CUDA = torch.device("cuda")


@pytest.fixture(params=CASES)
def host(request, tmp_path):
    return rlhub.ReplayBuffer(rich_dataset(tmp_path / "store"), 8, **CASES[request.param])


def test_the_gather_gives_the_hosts_batches_without_waiting(host):
    gather, rows = DeviceGather(host, CUDA), as_rows(draws(with_seed(host, 0), 5), CUDA)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = gather(rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.is_cuda for tensor in batch.values())
    assert_same_batch(batch, sampled(host, 5), exactly=False)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_cuda_graph_gathers_new_draws(host, compiled):
    on_device, drawn = DeviceGather(host, CUDA), with_seed(host, 0)
    rows = as_rows(draws(with_seed(host, 1), 2), CUDA)
    gather = on_device
    if compiled:
        torch.compiler.reset()
        gather = torch.compile(make_fx(lambda given: on_device(given))(rows), fullgraph=True)
    gather(rows)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batch = gather(rows)
    for _ in range(3):
        for name, tensor in as_rows(draws(drawn, 2), CUDA).items():
            rows[name].copy_(tensor)
        graph.replay()
        assert_same_batch(batch, sampled(host, 2), exactly=False)
