"""The real lerobot opens rlhub's exports, and rlhub reads what it writes. `make test-lerobot` installs it."""

import json
import os
import subprocess
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rlhub
from rlhub.core.images import channel_axis
from rlhub.dataset.dataset import view_behind
from rlhub.dataset.gather import Steps

from support.episodes import rich_episode
from support.lerobot_exports import CODINGS, filmed, photographed, pictured, rearranged
from support.stored import assert_same_data, load
from support.varied import varied_dataset

PYTHON = os.environ.get("RLHUB_LEROBOT_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="RLHUB_LEROBOT_PYTHON names an interpreter that has lerobot"),
]
BACKENDS = ("torchcodec", "pyav")
MAKERS = {
    **{coding: lambda folder, coding=coding: rearranged(filmed(folder, coding)) for coding in CODINGS},
    **{f"varied {seed}": partial(varied_dataset, seed) for seed in range(8)},
    "whole video": lambda folder: filmed(folder, "hevc in open groups"),
    "layouts": pictured,
    "jpeg": photographed,
    "rich": lambda folder: rlhub.from_episodes([rich_episode(0, 3), rich_episode(1, 2)], folder),
}
CODECS = ("av1", "h264", "hevc")


def run_lerobot(folder, *words):
    settings = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hf"), "PYTHONPATH": ""}
    program = Path(__file__).parents[1] / "support" / "real_lerobot.py"
    done = subprocess.run([PYTHON, "-P", program, *words], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Every export, read by lerobot in one process, since it takes long to import."""
    folder = tmp_path_factory.mktemp("lerobot")
    run_lerobot(folder, "record", folder / "recording")
    (sources := folder / "sources").mkdir()
    with pytest.MonkeyPatch.context() as settings, warnings.catch_warnings():
        settings.setenv("RLHUB_HOME", str(folder / "cache"))
        warnings.simplefilter("ignore", rlhub.errors.DataWarning)
        recording = load(folder / "recording", images="video")
        # With pandas 3, lerobot cannot shorten any dataset that has a matrix, such as observation.grid.
        vectors = load(folder / "recording", images="video", keys=["observation.images", "action", "info"])
        datasets = {"picked": recording.select([2, 0]), "no matrix": vectors.select([2, 0]), "again": recording}
        datasets |= {name: make(sources / name) for name, make in MAKERS.items()}
        for name, dataset in datasets.items():
            rlhub.export(dataset, folder / name, format="lerobot")
        for codec in CODECS:
            rlhub.export(load(sources / "av1"), folder / f"as {codec}", format="lerobot", codec=codec, fps=29.97)
    names = ["recording", *datasets, *(f"as {codec}" for codec in CODECS)]
    run_lerobot(folder, "read", *(folder / name for name in names))
    return SimpleNamespace(
        folder=folder,
        datasets=datasets,
        items=lambda name, backend="torchcodec": dict(np.load(folder / f"{name}.{backend}.npz")),
        facts=lambda name: json.loads((folder / f"{name}.json").read_text()),
    )


def as_lerobot_gives(values, feature):
    """It puts channels first and scales them to 0..1, and has only one kind of float."""
    if feature["dtype"] in ("image", "video"):
        axis = channel_axis(values.shape[1:])
        frames = values[:, None] if axis is None else np.moveaxis(values, axis + 1, 1)
        return frames.astype(np.float32) / (255 if values.dtype == np.uint8 else 1)
    if values.dtype.hasobject:
        values = values.astype(str)
    values = values.astype(np.float32) if values.dtype.kind == "f" else values
    return values.reshape(-1) if feature["shape"] == [1] else values


def assert_lerobot_sees(dataset, root, items):
    view = view_behind(dataset)
    steps, label = Steps.at(view, np.arange(view.size)), json.loads((root / "rlhub-export.json").read_text())
    features = json.loads((root / "meta/info.json").read_text())["features"]
    compared = {tuple(leaf["key"]): leaf["feature"] for leaf in label["leaves"] if leaf["feature"]}
    assert any(key[0] == "observation" for key in compared)
    for key, name in compared.items():
        np.testing.assert_array_equal(items[name], as_lerobot_gives(steps.column(key), features[name]), err_msg=name)
    for name, expected in {"episode_index": steps.episode, "frame_index": steps.step, "index": steps.index}.items():
        np.testing.assert_array_equal(items[name], expected)
    if ("info", "task") in view.columns:
        assert items["task"].tolist() == steps.column(("info", "task")).tolist()


# lerobot's PyAV takes all video for BT.601, and so differs from its torchcodec on BT.709, whoever wrote the file.
@pytest.mark.parametrize(
    ("name", "backend"), [pair for pair in product(MAKERS, BACKENDS) if pair != ("h264 in full range", "pyav")]
)
def test_lerobot_reads_equal_values(exported, name, backend):
    assert_lerobot_sees(exported.datasets[name], exported.folder / name, exported.items(name, backend))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("codec", CODECS)
def test_lerobot_and_rlhub_read_the_same_from_a_lossy_export(exported, codec, backend):
    root = exported.folder / f"as {codec}"
    assert_lerobot_sees(load(root), root, exported.items(root.name, backend))


def test_lerobot_cannot_tell_its_recording_from_the_export_of_it(exported):
    before, after = exported.items("recording"), exported.items("again")
    assert before.keys() == after.keys()
    for key in before:
        np.testing.assert_array_equal(after[key], before[key], err_msg=key, strict=True)
    ours, theirs = exported.facts("again"), exported.facts("recording")
    statistics = ours.pop("stats"), theirs.pop("stats")
    assert ours == theirs
    assert statistics[0].keys() == statistics[1].keys()
    for key, kinds in statistics[1].items():
        assert {kind: np.shape(rows) for kind, rows in kinds.items()} == {
            kind: np.shape(rows) for kind, rows in statistics[0][key].items()
        }
        for kind in ("mean", "std"):  # Its own are of the frames before they were encoded.
            np.testing.assert_allclose(
                statistics[0][key][kind], kinds[kind], rtol=0.1 if "images" in key else 1e-5, err_msg=key
            )
    assert_same_data(load(exported.folder / "again"), exported.datasets["again"])


def test_lerobots_tools_merge_and_shorten_an_export(exported):
    recording = exported.items("recording")
    rows = {"picked": np.r_[8:12, 0:5], "merged": np.r_[0:12, 8:12, 0:5], "shortened": np.r_[0:5]}
    for name, picked in rows.items():
        for key in ("action", "observation.images.far", "task"):
            np.testing.assert_array_equal(exported.items(name)[key], recording[key][picked], err_msg=f"{name}, {key}")
        mean = exported.facts(name)["stats"]["action"]["mean"]
        np.testing.assert_allclose(mean, recording["action"][picked].mean(axis=0), rtol=1e-5)


@pytest.mark.parametrize("images", ["raw", "video"])
def test_lance_storage_equals_the_recording_that_lerobot_converted(exported, images):
    converted, recording = (load(exported.folder / name, images=images) for name in ("recording-lance", "recording"))
    assert converted.digest == recording.digest
