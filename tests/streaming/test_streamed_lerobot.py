"""A LeRobot repository, streamed."""

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlhub
from benchmarks.writers.images import image_files
from rlhub.errors import DamagedFileError, DownloadError, FormatError

from support.files import files_in
from support.lerobot import edit_info, footage, make_lerobot
from support.stored import assert_same_data
from support.streams import asked, assert_same_batches, served
from support.video import FPS, frame_numbers, numbered_frames, write_video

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
    [("v2.0", {}), ("v2.1", {"image_size": (20, 24), "split": "test"}), ("v3.0", {}), ("v3.0", {"max_episodes": 3})],
)
def test_it_equals_the_local_copy(server, root, version, options, tmp_path):
    make_lerobot(root, version=version, cameras={"top": 2, "wrist": 5})
    streamed, local = both(server, root, **options)
    assert_same_batches(streamed, local, frame_stack=2)
    assert_same_data(streamed, local)
    assert all("Range" in seen.headers for seen in server.gets(".mp4"))
    assert_same_data(streamed.save(tmp_path / "saved"), local)


@pytest.mark.parametrize(
    "encoding",
    [
        {"codec": "libsvtav1", "options": {"g": "2", "preset": "12"}},
        {"codec": "libx264", "options": {"g": "12", "bf": "3", "x264-params": "open-gop=1:scenecut=0"}},
        {"codec": "libx264", "container_options": {"movflags": "faststart"}},
        {"codec": "libx265", "options": {"g": "8", "preset": "ultrafast", "x265-params": "log-level=none"}},
    ],
    ids=["av1", "open groups", "index first", "hevc"],
)
def test_the_index_comes_from_the_header(server, root, encoding):
    make_lerobot(root, (99, 99), cameras={"top": 2})
    size = write_video(root / TOP, noise(198), **encoding).stat().st_size
    streamed = rlhub.load_dataset(served(server, root), stream=True)
    assert sum(stop - start for start, stop in asked(server, TOP)) < size / 3
    assert_same_data(streamed, rlhub.load_dataset(root))


def test_an_edit_list_that_hides_frames(server, root):
    make_lerobot(root, (5, 4), cameras={"top": 2})
    write_video(root / TOP, numbered_frames([7, 7, 7, *footage((5, 4))]), first=-3)
    streamed, _ = both(server, root)
    assert frame_numbers(streamed[:]["observation", "images", "top"]) == footage((5, 4))


def test_joined_recordings_with_parameters_of_their_own(server, root, tmp_path):
    """Only the second recording's first packet has its parameters, far from the header."""
    make_lerobot(root, (60, 12), cameras={"top": 2})
    first = write_video(tmp_path / "a.mp4", noise(60), options={"g": "4", "bf": "0", "crf": "10"})
    second = write_video(tmp_path / "b.mp4", noise(12), options={"g": "4", "bf": "0", "crf": "40", "coder": "cavlc"})
    with av.open(str(root / TOP), "w") as joined, av.open(str(first)) as one, av.open(str(second)) as other:
        stream, extra = joined.add_stream_from_template(one.streams[0]), other.streams[0].codec_context.extradata
        end = 8 + int.from_bytes(extra[6:8])
        sets = b"\0\0" + extra[6:end] + b"\0\0" + extra[end + 1 : end + 3 + int.from_bytes(extra[end + 1 : end + 3])]
        packets = [packet for file in (one, other) for packet in file.demux() if packet.size]
        for number, packet in enumerate(packets):
            copy = av.Packet(sets * (number == 60) + bytes(packet))
            copy.stream, copy.is_keyframe, copy.time_base = stream, packet.is_keyframe, packet.time_base
            copy.pts = copy.dts = number * (step := packet.time_base.denominator // FPS)
            copy.duration = step
            joined.mux(copy)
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
def test_images_in_parquet(server, root, version, options, limit, monkeypatch):
    monkeypatch.setenv("RLHUB_STREAM_CACHE", limit)
    make_lerobot(root, (30,) * 4, version=version, columns={"observation.image": pictures})
    for path in root.glob("data/*/*"):
        pq.write_table(pq.read_table(path), path, row_group_size=14)
    streamed, local = both(server, root, **options)
    assert sum(seen.sent for seen in server.seen) < sum(map(len, files_in(root).values())) / 2
    assert_same_batches(streamed, local, frame_stack=2)
    assert_same_data(streamed, local)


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
