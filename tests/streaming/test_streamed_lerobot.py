"""A LeRobot repository, streamed."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlhub
from benchmarks.writers.images import image_files
from rlhub.errors import DamagedFileError, DownloadError, FormatError, RlhubError, UsageError
from rlhub.store.cache import size_of

from support.files import files_in
from support.lerobot import edit_info, footage, make_lerobot
from support.stored import assert_same_data
from support.streams import asked, assert_same_batch, assert_same_batches, served
from support.video import AV1, HEVC, frame_numbers, h264, joined, numbered_frames, write_video

TOP = "videos/observation.images.top/chunk-000/file-000.mp4"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "robot"


def both(server, root, **options):
    return rlhub.load_dataset(served(server, root), stream=True, **options), rlhub.load_dataset(root, **options)


def noise(count):
    return np.random.default_rng(0).integers(0, 256, (count, 64, 68, 3), np.uint8)


@pytest.mark.parametrize(
    ("version", "options"),
    [
        pytest.param("v2.0", {}, marks=pytest.mark.slow),
        ("v2.1", {"image_size": (20, 24), "split": "test"}),
        ("v3.0", {}),
        pytest.param("v3.0", {"max_episodes": 3}, marks=pytest.mark.slow),
    ],
)
def test_it_equals_the_local_copy(server, root, version, options, tmp_path):
    make_lerobot(root, version=version, cameras={"top": 2, "wrist": 5})
    streamed, local = both(server, root, **options)
    assert_same_batches(streamed, local, frame_stack=2)
    assert_same_data(streamed, local)
    assert all("Range" in seen.headers for seen in server.gets(".mp4"))
    assert_same_data(streamed.save(tmp_path / "saved"), local)


def test_info_gives_the_sizes_of_a_download(server, root, cli):
    make_lerobot(root, (60, 40), cameras={"top": 2})
    write_video(root / TOP, noise(100))
    sizes = json.loads(cli("info", served(server, root), "--stream", "--json").stdout)["disk_bytes_by_images"]
    true = {images: size_of(rlhub.load_dataset(root, images=images).path) for images in ("raw", "video")}
    assert sizes == pytest.approx(true, rel=0.1)


ENCODINGS = {
    "av1": AV1,
    "av1 in full range": AV1 | {"colours": {"colorspace": 1, "color_range": 2}},
    "open groups": h264("open-gop=1"),
    "bt709 with the index first": h264()
    | {"colours": {"colorspace": 1}, "container_options": {"movflags": "faststart"}},
    "hevc in full range": HEVC | {"colours": {"colorspace": 1, "color_range": 2}},
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_index_comes_from_the_header(server, root, encoding):
    make_lerobot(root, (40, 40), cameras={"top": 2})
    size = write_video(root / TOP, noise(80), **ENCODINGS[encoding]).stat().st_size
    streamed = rlhub.load_dataset(served(server, root), stream=True)
    assert sum(stop - start for start, stop in asked(server, TOP)) < min(size / 2, 45_000)
    assert_same_data(streamed, rlhub.load_dataset(root))


def test_an_edit_list_that_hides_frames(server, root):
    make_lerobot(root, (5, 4), cameras={"top": 2})
    write_video(root / TOP, numbered_frames([7, 7, 7, *footage((5, 4))]), first=-3)
    streamed, _ = both(server, root)
    assert frame_numbers(streamed[:]["observation", "images", "top"]) == footage((5, 4))


@pytest.mark.parametrize("carried_in", ["first packet", "sample entry"])
def test_joined_recordings_with_parameters_of_their_own(server, root, tmp_path, carried_in):
    """Only one packet, far from the header, may have the second recording's parameters."""
    make_lerobot(root, (60, 12), cameras={"top": 2})
    first = write_video(tmp_path / "a.mp4", noise(60), options={"g": "4", "bf": "0", "crf": "10"})
    second = write_video(tmp_path / "b.mp4", noise(12), options={"g": "4", "bf": "0", "crf": "40", "coder": "cavlc"})
    joined(root / TOP, [first, second], carried_in=carried_in)
    with av.open(str(second)) as file:
        expected = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    streamed = rlhub.load_dataset(served(server, root), stream=True)
    np.testing.assert_array_equal(streamed[[70, 3, 65]]["observation", "images", "top"][::2], expected[10:4:-5])


@pytest.mark.parametrize(
    ("encoding", "said"),
    [
        ({"format": "matroska"}, "Matroska"),
        ({"container_options": {"movflags": "frag_keyframe+empty_moov"}}, "fragmented"),
        ({"codec": "mpeg4"}, "codec mpeg4"),
    ],
)
def test_video_that_cannot_be_streamed_is_refused_by_name(server, root, encoding, said):
    write_video(make_lerobot(root, (5, 4), cameras={"top": 2}) / TOP, noise(9), **encoding)
    with pytest.raises(FormatError, match=f"file-000.mp4 cannot be streamed.*{said}.*Leave stream=True out"):
        rlhub.load_dataset(served(server, root), stream=True)


def test_missing_cut_and_corrupt_video(server, root):
    make_lerobot(root, (50, 50), cameras={"top": 2})
    write_video(root / TOP, noise(100), container_options={"movflags": "faststart"})
    address, sound = served(server, root), server.files.pop(f"/data/{TOP}")
    with pytest.raises(FormatError, match=r"lacks: observation\.images\.top"):
        rlhub.load_dataset(address, stream=True)
    server.files[f"/data/{TOP}"] = sound[:-20_000]
    with pytest.raises(DownloadError, match=r"file-000\.mp4 is cut short"):
        rlhub.load_dataset(address, stream=True)
    server.files[f"/data/{TOP}"] = sound[:-20_000] + bytes(20_000)
    with pytest.raises(DamagedFileError, match=r"frame \d+ of videos/.*file-000\.mp4"):
        rlhub.load_dataset(address, stream=True)[99]


def pictures(episode, steps):
    frames = np.random.default_rng(episode).integers(0, 256, (len(steps), 64, 68, 3), np.uint8)
    frames[-1] = frames[0]  # Parquet keeps a repeated image once.
    return pa.array([{"bytes": file, "path": "frame.png"} for file in image_files(frames)])


@pytest.mark.parametrize(
    ("version", "options", "limit"), [("v2.1", {}, "1GB"), ("v3.0", {"image_size": 24}, "1GB"), ("v3.0", {}, "0")]
)
@pytest.mark.slow
def test_images_in_parquet(server, root, version, options, limit, monkeypatch):
    monkeypatch.setenv("RLHUB_STREAM_CACHE", limit)
    make_lerobot(root, (30,) * 4, version=version, columns={"observation.image": pictures})
    for path in root.glob("data/*/*"):
        pq.write_table(pq.read_table(path), path, row_group_size=14)
    streamed, local = both(server, root, **options)
    assert sum(seen.sent for seen in server.seen) < sum(map(len, files_in(root).values())) / 2
    assert_same_batches(streamed, local, frame_stack=2)
    assert_same_data(streamed, local)


def test_other_pictures_of_the_same_sizes_give_another_digest(server, root):
    make_lerobot(root, (5, 4), cameras={"top": 2})
    address = served(server, root)
    state = rlhub.ReplayBuffer(rlhub.load_dataset(address, stream=True), 2).state_dict()
    server.files[f"/data/{TOP}"] = server.files[f"/data/{TOP}"].replace(b"x264", b"y264")
    with pytest.raises(UsageError, match="saved with dataset"):
        rlhub.ReplayBuffer(rlhub.load_dataset(address, stream=True, refresh=True), 2).load_state_dict(state)


def test_a_streams_tables_are_not_taken_for_a_store(server, root, cache):
    rlhub.load_dataset(served(server, make_lerobot(root, (5, 4), cameras={"top": 2})), stream=True)
    (tables,) = cache.glob("streams/*/tables-*/*")
    for source, stream in ((tables, False), (served(server, tables, "tables"), True)):
        with pytest.raises(RlhubError, match=r"only a stream's tables.*save\(\)"):
            rlhub.load_dataset(source, stream=stream)


@pytest.mark.slow
def test_a_saved_store_has_the_statistics_of_depth_video(server, root, tmp_path):
    make_lerobot(root, (5, 4), cameras={"top": 2})
    codes = np.random.default_rng(0).integers(0, 4096, (9, 64, 64), np.uint16)
    write_video(root / TOP, codes, pixels=("gray12le", "gray12le"), **HEVC)
    local = rlhub.load_dataset(served(server, root), stream=True).save(tmp_path / "saved")
    streamed = rlhub.load_dataset(served(server, local.path, "saved"), stream=True)
    server.seen.clear()
    assert_same_batch(streamed.stats(), rlhub.load_dataset(root).stats())
    assert not server.seen


def test_images_in_files_of_their_own_are_refused(server, root):
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    make_lerobot(root, columns={"observation.image": lambda _, steps: pa.array([{"path": "a.png"}] * len(steps), kind)})
    with pytest.raises(FormatError, match=r"cannot be streamed.*Leave stream=True out"):
        rlhub.load_dataset(served(server, root), stream=True)


def test_on_the_hub_it_stays_at_its_commit_and_resolves_each_file_once(hub, root, cli):
    make_lerobot(root, (99, 99), cameras={"top": 2})
    write_video(root / TOP, noise(198))
    commit, local = hub.add_repository("lab/robot", root), rlhub.load_dataset(root)
    streamed = rlhub.load_dataset("lab/robot", stream=True)
    write_video(root / TOP, noise(198)[::-1])
    edit_info(root, lambda info: info.update(robot_type="another"))
    hub.add_repository("lab/robot", root)
    hub.seen.clear()
    assert_same_batches(streamed, local)
    for step in range(0, 198, 20):
        assert streamed[step]["observation", "images", "top"].equal(local[step]["observation", "images", "top"])
    assert [seen.path for seen in hub.seen] == [f"/datasets/lab/robot/resolve/{commit}/{TOP}"]
    assert f"hf://lab/robot@{commit}" in cli("info", "lab/robot", "--stream").stdout
    assert rlhub.load_dataset(f"hf://lab/robot@{commit}", stream=True).digest == streamed.digest
    assert rlhub.load_dataset("lab/robot", stream=True, refresh=True).digest != streamed.digest


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::rlhub.errors.DataWarning")
def test_the_real_sample(server, samples):
    assert_same_data(*both(server, samples / "lerobot/v3.0-tiny-video"))
