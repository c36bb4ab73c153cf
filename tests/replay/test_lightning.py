"""`buffer.dataloader()` under the real Lightning."""

import multiprocessing

import pytest
import torch

import rlhub
from rlhub.samplers import Epochs, Uniform

from support.episodes import numbered_episodes

pytestmark = pytest.mark.slow
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


@pytest.fixture
def ds(tmp_path):
    return rlhub.from_episodes(numbered_episodes(10, 31, 62), tmp_path / "store")


def recorder():
    import lightning

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.trained, self.validated = [], []

        def training_step(self, batch):
            self.trained.append(batch["index"].tolist())
            return (self.weight - batch["next", "reward"]).square().mean()

        def validation_step(self, batch):
            self.validated += [] if self.trainer.sanity_checking else batch["index"].tolist()
            self.log("reward", batch["next", "reward"].mean())

        def predict_step(self, batch):
            return batch["index"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Recorder()


def trainer(folder, saving, **options):
    import lightning

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], **quiet, **options)


@pytest.mark.parametrize(
    ("sampler", "workers", "saving", "limit"),
    [
        (Epochs(), {}, {}, 4),
        (Epochs(), {}, {"every_n_train_steps": 2}, 4),
        (Uniform(), {}, {}, 3),
        (Uniform(), FORKED, {"every_n_train_steps": 5}, 4),
    ],
    ids=["after epochs", "within epochs", "limited epochs", "workers"],
)
def test_lightning_validates_and_resumes_exactly(ds, tmp_path, sampler, workers, saving, limit):
    if workers and "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork")

    def fit(folder, checkpoint=None):
        model = recorder()
        training = rlhub.ReplayBuffer(ds, 30, sampler=sampler).dataloader(**workers)
        validation = rlhub.ReplayBuffer(ds, 30, sampler=Epochs()).dataloader()
        trainer(folder, saving, limit_train_batches=limit).fit(model, training, validation, ckpt_path=checkpoint)
        return model

    straight = fit(tmp_path / "straight")
    assert len(straight.trained) == len(set(map(tuple, straight.trained))) == 3 * limit
    assert sorted(straight.validated) == sorted(3 * list(range(103)))
    checkpoints = {int(path.stem.removeprefix("step=")): path for path in (tmp_path / "straight").iterdir()}
    assert len(checkpoints) > 1
    for step, path in checkpoints.items():
        resumed = fit(tmp_path / f"from {step}", path)
        assert resumed.trained == straight.trained[step:], step
        assert resumed.weight == straight.weight


def test_lightning_predicts_for_every_step(ds, tmp_path):
    loader = rlhub.ReplayBuffer(ds, 30, sampler=Epochs()).dataloader()
    assert sorted(torch.cat(trainer(tmp_path, {}).predict(recorder(), loader)).tolist()) == list(range(103))
