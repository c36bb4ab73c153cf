"""What a run stores, and resuming from it."""

import json
import os
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rlhub
from rlhub.errors import StoreError, TrainingError, UsageError

from support.processes import start_python
from support.training import TINY, TINY_FLAGS, interrupting_at, losses, weights


def test_the_run_folder(pendulum, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    records, out = [], tmp_path / "run"
    settings = TINY | {"eval_episodes": 2, "eval_every": 4, "log_every": 5, "seed": 7}
    run = rlhub.train(pendulum, "TD3+BC", steps=10, out=out, callback=records.append, tensorboard=True, **settings)
    described = json.loads((out / "run.json").read_text())
    assert (described["format_version"], described["settings"]["seed"]) == (1, 7)
    assert described["dataset"]["digest"] == pendulum.digest
    assert described["versions"]["torch"] == torch.__version__
    assert records == run.metrics == [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == [4, 5, 8, 10, 10]
    assert ["test/return" in record for record in records] == [True, False, True, False, True]
    assert all(seconds > 0 for seconds in run.summary["seconds"].values())
    assert [event.step for event in EventAccumulator(str(out)).Reload().Scalars("critic_loss")] == [5, 10]

    shutil.rmtree(tmp_path / "cache")
    observations = np.random.default_rng(0).normal(size=(6, 3))
    assert np.array_equal(rlhub.load_policy(out)(observations), run.policy(observations))
    with pytest.raises(StoreError, match="already holds a run"):
        rlhub.train(pendulum, out=out, steps=1)
    (out / "run.json").write_text(json.dumps(described | {"format_version": 2}))
    with pytest.raises(StoreError, match="Upgrade rlhub"):
        rlhub.load_policy(out)


@pytest.mark.parametrize(
    ("algo", "length"),
    [("iql", {"steps": 30}), ("cql", {"steps": 30}), ("td3bc", {"steps": 30}), ("rebrac", {"epochs": 1})],
)
def test_ctrl_c_saves_and_resuming_is_bit_exact(pendulum, tmp_path, algo, length):
    settings = TINY | length | {"log_every": 7, "eval_episodes": 1, "eval_every": 20}
    rlhub.train(pendulum, algo, out=tmp_path / "straight", **settings)

    def interrupt(record):
        if record["step"] == 21:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        rlhub.train(pendulum, algo, out=tmp_path / "stopped", callback=interrupt, **settings)
    assert load_file(tmp_path / "stopped/checkpoint.safetensors")["step"] == 21
    torch.manual_seed(123)
    resumed = rlhub.train(pendulum, algo, out=tmp_path / "stopped", resume=True)
    straight, stopped = (load_file(tmp_path / name / "checkpoint.safetensors") for name in ("straight", "stopped"))
    torch.testing.assert_close(stopped, straight, rtol=0, atol=0)
    assert [record["step"] for record in resumed.metrics][:5] == [7, 14, 20, 21, 28]


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_stopped_process_resumes(cli, pendulum, tmp_path, name, status):
    flags = ["--steps", 600, "--checkpoint-every", 20, "--log-every", 7, *TINY_FLAGS]
    words, out = ["train", pendulum.path, *flags, "--json", "--out"], tmp_path / "run"
    with start_python("-m", "rlhub", *words, out) as process:
        while not (out / "checkpoint.safetensors").exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(getattr(signal, name))
        process.communicate()
    assert process.returncode == status
    resumed, straight = (json.loads(cli(*words, folder, "--resume").stdout) for folder in (out, tmp_path / "straight"))
    assert resumed["weights_sha256"] == straight["weights_sha256"]
    logged = [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert logged == [*range(7, 600, 7), 600]


def test_resuming_refuses_another_run(pendulum, tmp_path):
    first = rlhub.train(pendulum, "bc", steps=4, out=tmp_path / "run", **TINY)
    for dataset, algo, settings, complaint in (
        (pendulum, "bc", {"seed": 1}, "seed=0"),
        (pendulum, "iql", {}, "trains bc"),
        (pendulum.select([0]), "bc", {}, "another dataset"),
    ):
        with pytest.raises(UsageError, match=complaint):
            rlhub.train(dataset, algo, out=tmp_path / "run", resume=True, **settings)
    assert weights(rlhub.train(pendulum, "bc", out=tmp_path / "run", resume=True)) == weights(first)
    longer = rlhub.train(pendulum, "bc", steps=9, out=tmp_path / "run", resume=True)
    assert weights(longer) == weights(rlhub.train(pendulum, "bc", steps=9, **TINY))


def test_a_non_finite_loss_names_its_step_and_keeps_the_checkpoint(pendulum, tmp_path):
    poisoned = pendulum.relabel(lambda batch: batch["next", "reward"].where(batch["index"][:, None] != 500, torch.nan))
    buffer = rlhub.ReplayBuffer(poisoned, 16)
    step = next(step for step, batch in enumerate(buffer, 1) if (batch["index"] == 500).any())
    assert step > 5
    with pytest.raises(TrainingError, match=f"critic_loss became non-finite at step {step}\\."):
        rlhub.train(poisoned, "iql", steps=2000, checkpoint_every=5, out=tmp_path / "run", **TINY)
    kept = load_file(tmp_path / "run/checkpoint.safetensors")
    assert kept["step"] == (step - 1) // 5 * 5
    assert all(tensor.isfinite().all() for tensor in kept.values())


def test_a_folder_takes_one_run_at_a_time(pendulum, tmp_path):
    out, refused = tmp_path / "run", []

    def second_run(record):
        for options in ({"overwrite": True}, {"resume": True}):
            with pytest.raises(StoreError, match="Another run is writing"):
                rlhub.train(pendulum, "bc", steps=3, out=out, **options, **TINY)
            refused.append(options)

    run = rlhub.train(pendulum, "bc", steps=2, out=out, callback=second_run, **TINY)
    assert len(refused) == 2
    assert weights(rlhub.train(pendulum, "bc", out=out, resume=True)) == weights(run)


def test_a_resumed_run_logs_the_means_of_an_unbroken_one(pendulum, tmp_path):
    settings = TINY | {"steps": 12, "log_every": 10, "eval_every": 3, "eval_episodes": 1}
    with pytest.raises(KeyboardInterrupt):
        rlhub.train(pendulum, "td3bc", out=tmp_path / "run", callback=interrupting_at(3), **settings)
    resumed = rlhub.train(pendulum, "td3bc", out=tmp_path / "run", resume=True)
    assert losses(resumed) == losses(rlhub.train(pendulum, "td3bc", **settings))
