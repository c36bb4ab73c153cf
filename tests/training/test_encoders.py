"""The networks that read frames."""

import numpy as np
import torch

import rlhub
from rlhub.algorithms import BC, Encoder
from rlhub.training.io_spec import spec_of


def test_the_encoders_have_the_published_sizes(tmp_path):
    def built(shape, **settings):
        episode = {"observations": np.zeros((2, *shape), np.uint8), "actions": [14], "rewards": [0]}
        ds = rlhub.from_episodes([episode], tmp_path / "store", overwrite=True)
        config = BC.Config(hidden_sizes=(256,), **settings)
        return BC(spec_of(ds, config), config), Encoder(spec_of(ds, config), config)

    assert sum(parameter.numel() for parameter in built((3, 64, 64))[0].parameters()) == 625_999
    assert built((84, 84), frame_stack=4)[1].size == 3136
    first, last = built((3, 20, 24), frame_stack=2)[1], built((20, 24, 3), frame_stack=2)[1]
    last.load_state_dict(first.state_dict())
    frames = torch.rand(2, 2, 3, 20, 24)
    torch.testing.assert_close(first(frames), last(frames.movedim(2, -1)))
