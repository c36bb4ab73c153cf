"""LeRobot's Lance storage, as Lance writes it. tests/sharing/test_real_lerobot.py reads that of LeRobot's converter."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlhub.errors import FormatError, LimitError, MissingExtraError, RlhubError, UsageError

from support.files import files_in, written
from support.lerobot import edit_info, make_lerobot
from support.stored import assert_same_data, lengths, load
from support.streams import served

pytestmark = pytest.mark.slow
TABLES_ONLY = ["observation.state", "action"]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lance")
    make_lerobot(folder / "parquet", cameras={"top": 3, "left_wrist": 2})
    subprocess.run(
        [sys.executable, "-m", "support.to_lance", folder / "parquet"], cwd=Path(__file__).parents[1], check=True
    )
    return folder


@pytest.fixture
def root(copies, tmp_path):
    return shutil.copytree(copies / "packed", tmp_path / "robot")


@pytest.mark.parametrize(
    ("blobs", "images", "files"), [("inline", "raw", 0), ("packed", "video", 2), ("dedicated", "video", 5)]
)
def test_it_equals_the_dataset_that_it_was_converted_from(copies, blobs, images, files):
    assert len(list((copies / blobs).rglob("*.blob"))) == files
    assert load(copies / blobs, images=images).digest == load(copies / "parquet", images=images).digest
    assert "lance" not in sys.modules


def test_only_the_videos_that_are_needed_are_fetched(hub, copies):
    hub.add_repository("lab/robot", files_in(copies / "dedicated"))
    assert_same_data(load("lab/robot", keys=TABLES_ONLY), load(copies / "parquet", keys=TABLES_ONLY))
    assert not hub.gets("videos.lance/")
    assert_same_data(load("lab/robot", max_episodes=2), load(copies / "parquet", max_episodes=2))
    assert len({seen.path.partition("?")[0].rpartition("/data/")[2] for seen in hub.gets(".blob")}) == 2


def test_an_early_conversion_is_told_by_its_tables(root, copies):
    edit_info(root, lambda info: info.pop("storage_format"))
    assert_same_data(load(root, keys=TABLES_ONLY), load(copies / "parquet", keys=TABLES_ONLY))


def test_the_newest_version_is_read(copies):
    with pytest.raises(FormatError, match=r"frames\.lance, episode 1.*2 rows have this episode_index"):
        load(copies / "a row deleted", keys=TABLES_ONLY)
    assert lengths(load(copies / "a row deleted", keys=TABLES_ONLY, skip_bad_episodes=True)) == [5, 4, 6, 3]


@pytest.mark.parametrize(
    ("name", "message"), [("linked videos", "does not hold the bytes"), ("linked rows", "outside its own folder")]
)
def test_no_file_outside_the_dataset_is_read(copies, name, message):
    with pytest.raises(FormatError, match=message):
        load(copies / name)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("frames.lance/data/*.lance", r"robot/frames\.lance cannot be read"),
        ("videos.lance/_versions/*.manifest", r"robot/videos\.lance cannot be read"),
        ("videos.lance/data/*/*.blob", r"\.mp4 in robot/videos\.lance is cut short"),
    ],
)
def test_a_cut_file_is_an_error(root, files, message):
    for file in root.glob(files):
        file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(FormatError, match=message):
        load(root)


def test_a_missing_table_is_named(root):
    shutil.rmtree(root / "videos.lance")
    with pytest.raises(FormatError, match=r"videos\.lance is missing.*complete copy"):
        load(root)


def test_features_that_lance_spells_alike_are_refused(root):
    edit_info(root, lambda info: info["features"].update(observation_state={"dtype": "float32", "shape": [2]}))
    with pytest.raises(FormatError, match="spells alike"):
        load(root)


def test_a_table_may_not_unpack_without_bound(root, monkeypatch):
    monkeypatch.setattr("rlhub.converters._common.lance_tables.ARRAY", (0, 0))
    with pytest.raises(LimitError, match=r"frames\.lance would unpack"):
        load(root, keys=TABLES_ONLY)


def test_the_extra_is_named(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "lance", None)
    with pytest.raises(MissingExtraError, match=r"rlhub\[lance\]"):
        load(root)


def test_a_broken_extra_is_not_called_a_bad_table(root, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(written(tmp_path / "site/lance.py", b"import absent").parent))
    with pytest.raises(MissingExtraError, match=r"pylance, which is broken.*absent"):
        load(root)


def test_it_is_not_streamed(hub, root):
    hub.add_repository("lab/robot", files_in(root))
    with pytest.raises(UsageError, match=r"Lance storage.*Leave stream=True out"):
        load("lab/robot", stream=True)


def test_a_host_that_cannot_list_is_told(server, root):
    with pytest.raises(RlhubError, match="list"):
        load(served(server, root) + "/")
