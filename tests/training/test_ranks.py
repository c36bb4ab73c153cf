"""One model on several processes, under torchrun."""

import json
import socket
import sys

import torch

from support.processes import output_of
from support.training import SHORT


def torchrun(*words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return output_of("-m", "torch.distributed.run", "--nproc-per-node", 2, *place, *words, variables=loopback)


def test_torchrun_has_one_writer(store, tmp_path):
    summary = json.loads(
        torchrun("-m", "rlhub", "train", store, "--out", tmp_path / "run", "--json", "--log-every", "3", *SHORT)
    )
    assert (summary["ranks"], summary["steps"]) == (2, 6)
    assert [json.loads(line)["step"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()] == [3, 6, 6]


RANKS = """
import signal, sys, torch, rlhub
from rlhub.training.compile import Updater

torch.distributed.init_process_group("gloo")
store, out = sys.argv[1:]
rank, drawn, update = torch.distributed.get_rank(), [], Updater.__call__
Updater.__call__ = lambda self, batch, step: drawn.append(batch["index"]) or update(self, batch, step)
settings = {"epochs": 1, "batch_size": 8, "hidden_sizes": (8,), "eval_episodes": 0, "log_every": 7}
straight = rlhub.train(store, "cql", **settings)
index = torch.cat(drawn)
try:
    rlhub.train(store, "cql", out=f"{out}/run", callback=lambda _: signal.raise_signal(signal.SIGTERM), **settings)
except SystemExit:
    torch.distributed.barrier()
    resumed = rlhub.train(store, "cql", out=f"{out}/run", resume=True)
torch.save([index, straight.policy.state_dict(), resumed.policy.state_dict()], f"{out}/{rank}.pt")
"""


def test_ranks_see_different_steps_and_keep_equal_weights(store, tmp_path):

    (tmp_path / "ranks.py").write_text(RANKS)
    torchrun(tmp_path / "ranks.py", store, tmp_path)
    (index, *weights), (other_index, *other_weights) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert sorted(torch.cat([index, other_index]).tolist()) == list(range(400))
    for found in (weights[1], *other_weights):
        torch.testing.assert_close(found, weights[0], rtol=0, atol=0)
