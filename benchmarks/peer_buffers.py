"""A dataset in each peer's own buffer."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rlhub


def usual_keys(dataset: rlhub.Dataset) -> Any:
    """Every step, with only the keys of rlhub's batch."""
    return dataset[:].exclude("index", "episode", "step", ("next", "last"), ("next", "valid"))


def with_next_action(dataset: rlhub.Dataset) -> Any:
    """The usual keys and the following step's action. An episode's last step repeats its own."""
    rows = usual_keys(dataset)
    rows["next", "action"] = torch.where(rows["next", "done"], rows["action"], rows["action"].roll(-1, 0))
    return rows


def torchrl_storages(dataset: rlhub.Dataset, folder: Path) -> dict[str, Any]:
    """Memory-mapped, as TorchRL's datasets are, and also wholly in memory."""
    from torchrl.data import TensorStorage

    logging.getLogger("torchrl").setLevel(logging.ERROR)
    data = usual_keys(dataset)
    storages = {"memmap": TensorStorage(data.memmap(folder)), "in memory": TensorStorage(data.clone())}
    os.sync()
    return storages


def d3rlpy_buffer(dataset: rlhub.Dataset) -> Any:
    import d3rlpy
    import structlog

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    data = dataset.to_numpy()
    return d3rlpy.dataset.MDPDataset(
        *(data[name] for name in ("observations", "actions", "rewards", "terminals", "timeouts"))
    )


def cpprb_buffer(dataset: rlhub.Dataset, *, prioritized: bool = False) -> Any:
    import cpprb

    data = dataset.to_numpy()
    names = {
        "obs": "observations",
        "act": "actions",
        "rew": "rewards",
        "next_obs": "next_observations",
        "done": "terminals",
    }
    fields = {name: {"shape": data[ours].shape[1:] or 1, "dtype": data[ours].dtype} for name, ours in names.items()}
    buffer = (cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer)(len(dataset), fields)
    buffer.add(**{name: data[ours] for name, ours in names.items()})
    return buffer


def minari_dataset(dataset: rlhub.Dataset, folder: Path) -> Any:
    import gymnasium
    import minari
    from minari.data_collector import EpisodeBuffer

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    episodes = [
        EpisodeBuffer(
            observations=torch.cat([steps["observation"], steps["next", "observation"][-1:]]).numpy(),
            actions=steps["action"].numpy(),
            rewards=steps["next", "reward"][:, 0].numpy(),
            terminations=steps["next", "terminated"][:, 0].numpy(),
            truncations=steps["next", "truncated"][:, 0].numpy(),
            infos={},
        )
        for steps in map(dataset.episode, range(dataset.num_episodes))
    ]
    observations, actions = (
        gymnasium.spaces.Box(-np.inf, np.inf, dataset[0][key].shape) for key in ("observation", "action")
    )
    return minari.create_dataset_from_buffers(
        "bench-v0", episodes, observation_space=observations, action_space=actions
    )
