import numpy as np
import pytest

import rlhub

from support.lerobot import make_lerobot
from support.stored import assert_same_data


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("options", [{}, {"image_size": (20, 24)}])
def test_a_video_store_equals_the_raw_one(tmp_path, version, options):
    root = make_lerobot(tmp_path / "robot", version=version, cameras={"top": 2, "wrist": 5})
    raw, video = (rlhub.load_dataset(root, images=images, **options) for images in ("raw", "video"))
    assert (raw.manifest["format_version"], video.manifest["format_version"]) == (1, 2)
    assert_same_data(video, raw)
    saved = video.select(np.array([3, 1])).save(tmp_path / "saved")
    assert saved.manifest["format_version"] == 2
    assert_same_data(saved, raw.select(np.array([3, 1])))
