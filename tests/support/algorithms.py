"""An algorithm with small random networks, and a batch for it."""

import numpy as np
import pytest
import torch

import rlhub
from rlhub.training.algorithms import algorithm_class
from rlhub.training.algorithms.base import Batch
from rlhub.training.io_spec import task_of

ROWS = 4


class Case:
    def __init__(self, folder, algo, *, discrete=False, **settings):
        torch.manual_seed(0)
        rng = np.random.default_rng(0)
        actions = np.arange(40) % 3 if discrete else rng.uniform(-1, 1, (40, 2))
        episode = {"observations": rng.normal(size=(41, 3)), "actions": actions, "rewards": rng.normal(size=40)}
        self.dataset = rlhub.from_episodes([episode], folder / "store", overwrite=True)
        kind = algorithm_class(algo, is_discrete=discrete)
        self.config = kind.Config(hidden_sizes=(5, 4), normalize_observations=False, batch_size=ROWS, **settings)
        self.algorithm = kind(task_of(self.dataset, self.config), self.config)
        with torch.no_grad():  # Targets and zero biases would otherwise hide mistakes.
            for parameter in self.algorithm.parameters():
                parameter.add_(0.3 * torch.randn_like(parameter))
        action = torch.tensor([2, 0, 1, 2]) if discrete else torch.rand(ROWS, 2) * 2 - 1
        seen, following, discount = torch.randn(ROWS, 3), torch.randn(ROWS, 3), torch.tensor([0.99, 0, 0.9, 0.99])
        self.batch = Batch([seen], action, 2 * torch.randn(ROWS), discount, [following], torch.rand(ROWS, 2))
        self.noise = {
            name: (torch.rand if kind.is_uniform else torch.randn)(kind.shape)
            for name, kind in self.algorithm.noise(ROWS).items()
        }

    def rows(self):
        """Observation, action, reward, discount, next observation, next action and noise, in float64."""
        for row in range(ROWS):
            fields = [(field[0] if isinstance(field, list) else field)[row].numpy() for field in self.batch]
            yield *fields, {name: values[..., row, :].double().numpy() for name, values in self.noise.items()}

    def check(self, per_row, **whole):
        """`per_row` has one dict for each row, whose means are the losses."""
        expected = {name: np.mean([row[name] for row in per_row]) for name in per_row[0]} | whole
        terms = self.algorithm.terms(self.batch, self.noise, True)
        assert {name: term.item() for name, term in terms.items() if name.endswith("_loss")} == pytest.approx(
            expected, rel=1e-4
        )

    def moved_by(self, name):
        """The top-level modules and parameters that get a gradient from one term."""
        self.algorithm.zero_grad()
        self.algorithm.terms(self.batch, self.noise, True)[name].backward()
        return {
            name.partition(".")[0]
            for name, p in self.algorithm.named_parameters()
            if p.grad is not None and p.grad.any()
        }
