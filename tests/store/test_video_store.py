"""`images="video"` against the raw store of the same source."""

import json
import pickle
import shutil
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from rlhub.converters.lerobot import blocks
from tensordict import TensorDict

import rlhub
from benchmarks.writers.images import image_files
from rlhub.core.video import decoding, scans, spares
from rlhub.dataset.dataset import view_behind
from rlhub.errors import DataWarning, DiskSpaceError, FormatError, StoreError
from rlhub.loading import registry
from rlhub.plugin import Episode, Format, read_video
from rlhub.samplers import Epochs, Goals, Offsets, Prioritized, Slices

from support.buffers import take
from support.lerobot import make_lerobot
from support.stored import assert_same_data
from support.training import assert_alike
from support.video import AV1, HEVC, decoded, h264, moving_scene, write_video

LENGTHS = (11, 3, 14, 9, 13)
TOP = ("observation", "images", "top")
FILE = "videos/observation.images.top/chunk-000/file-000.mp4"
BYTES = "blobs/observations/observation/images/top/bytes.memmap"


def robot(root, **settings):
    """Five episodes in one file, with a key frame every 8 frames, so that most start inside a group."""
    reward = {"next.reward": lambda _, steps: steps.astype(np.float32)}
    make_lerobot(root, LENGTHS, cameras={"top": 5}, columns=reward)
    write_video(root / FILE, settings.pop("frames", moving_scene(sum(LENGTHS))), **settings or h264("open-gop=1"))
    return root


def both(source, **options):
    return [rlhub.load_dataset(source, images=images, **options) for images in ("video", "raw")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return robot(tmp_path_factory.mktemp("robot"))


@pytest.fixture(scope="module")
def stores(source, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLHUB_HOME", str(tmp_path_factory.mktemp("cache")))
        return both(source)


@pytest.fixture
def passes(monkeypatch, stores):
    """The first packet of each pass that gave its frames. An earlier test may still be prefetching from `stores`."""
    found, run, shared = [], decoding._run, view_behind(stores[0]).store.leaves.values()

    def noted(one):
        run(one)
        if one.track.source not in shared:
            found.append(one.first)

    monkeypatch.setattr(decoding, "_run", noted)
    return found


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_converting_decodes_nothing_and_gives_the_same_data(tmp_path, version, monkeypatch):
    root = make_lerobot(tmp_path / "robot", version=version, cameras={"top": 2, "wrist": 5})
    with monkeypatch.context() as patch:
        patch.delattr(decoding.Colours, "pixels")
        video = rlhub.load_dataset(root, images="video")
    raw = rlhub.load_dataset(root)
    assert (raw.manifest["format_version"], video.manifest["format_version"]) == (1, 2)
    assert video.observation_space == raw.observation_space
    assert_same_data(video, raw)


@pytest.mark.parametrize("most_steps", [2, 12])
def test_episodes_that_are_read_as_a_block_give_the_store_that_they_give_one_by_one(tmp_path, most_steps, monkeypatch):
    columns = {"next.done": lambda _, steps: steps == steps[-1], "remark": lambda n, steps: [f"{n}"] * len(steps)}
    root = make_lerobot(tmp_path / "robot", LENGTHS, cameras={"top": 5, "wrist": 3}, columns=columns, per_file=5)
    sizes, to_block = [], blocks.to_block
    monkeypatch.setattr(blocks, "to_block", lambda rows, warn: sizes.append(rows.length) or to_block(rows, warn))
    monkeypatch.setattr(blocks, "_MOST_STEPS", most_steps)
    together, singly = (rlhub.load_dataset(root, images="video", skip_bad_episodes=skips) for skips in (False, True))
    assert sizes == {2: [], 12: [17, 22]}[most_steps]
    assert (together.digest, together.manifest["notes"]) == (singly.digest, singly.manifest["notes"])


def test_episodes_that_share_a_group_share_its_packets(source, stores):
    video, raw = stores
    assert_same_data(video, raw)
    assert np.array_equal(video[:][TOP], decoded(source / FILE))
    assert (video.path / BYTES).read_bytes() in (source / FILE).read_bytes()
    assert TensorDict.load_memmap(video.path)["observations"].batch_size == (55,)


def test_a_split_that_starts_inside_a_group_is_whole(source):
    assert_same_data(*both(source, split="test"))


def test_resizing_equals_the_raw_stores(source, tmp_path):
    video, raw = both(source, image_size=(20, 30))
    assert video.manifest["notes"] == raw.manifest["notes"]
    assert video.observation_space == raw.observation_space
    assert_same_data(video, raw)
    assert_same_data(video.select([3]).save(tmp_path / "saved"), raw.select([3]))


def test_depth_stays_video_and_is_not_resized(tmp_path):
    codes = moving_scene(sum(LENGTHS))[..., 0].astype(np.uint16) * 16
    settings = {"codec": "libx265", "options": {"x265-params": "log-level=0:lossless=1", "preset": "ultrafast"}}
    video, raw = both(robot(tmp_path / "robot", frames=codes, pixels=("gray12le", "gray12le"), **settings))
    assert video.manifest["format_version"] == 2
    assert np.array_equal(video[:][TOP].numpy(), codes[..., None])
    assert_same_data(video, raw)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sampler": Slices(4, pad=True)},
        {"sampler": Offsets({"observation": [-3, 0, 2]})},
        {"sampler": Goals(), "n_step": 3},
        {"sampler": Epochs(), "frame_stack": 3, "random_shift": 2, "prefetch": 2},
        pytest.param({"sampler": Prioritized()}, marks=pytest.mark.slow),
    ],
    ids=lambda settings: type(settings.get("sampler")).__name__,
)
def test_batches_equal_the_raw_stores_also_in_a_mix(stores, settings):
    video, raw = stores
    for ours, theirs in ((video, raw), ([video.select([4, 0]), raw, video], [raw.select([4, 0]), raw, raw])):
        found, expected = (take(rlhub.ReplayBuffer(data, batch_size=6, **settings), 2) for data in (ours, theirs))
        assert all((one == other).all() for one, other in zip(found, expected, strict=True))


def test_a_batch_takes_one_pass_for_each_key_frame(tmp_path, passes):
    video = rlhub.load_dataset(robot(tmp_path / "robot", **h264()), images="video")
    batch = rlhub.ReplayBuffer(video, batch_size=64, sampler=Goals(), frame_stack=2).sample()
    assert sorted(passes) == [0, 8, 16, 24, 32, 40, 48]
    before = batch["next"][TOP].clone()
    batch[TOP].zero_()
    assert torch.equal(batch["next"][TOP], before)
    passes.clear()
    video[[2, 33]]
    assert sorted(passes) == [0, 32]


def test_a_batchs_memory_is_used_again_only_once_nothing_refers_to_it(source, monkeypatch):
    video, raw = both(source)  # Opened anew, so that no scan has decoded ahead.
    monkeypatch.setattr(spares, "_LEAST_BYTES", 1)
    monkeypatch.setattr(spares, "_SPARES", deque(maxlen=4))
    batch = video[[40, 3, 20]]
    corner, address = batch[TOP][2, :9].numpy()[:, :9], batch[TOP].data_ptr()
    del batch
    assert all(video[[45, 1, 30]][TOP].data_ptr() != address for _ in range(3))
    assert np.array_equal(corner, raw[20][TOP][:9, :9])
    del corner
    assert address in [memory.ctypes.data for memory in spares._SPARES]
    assert address in [video[[45, 1, 30]][TOP].data_ptr() for _ in range(4)]


def test_a_scan_does_not_go_back_to_the_key_frame_for_each_row(tmp_path, passes, monkeypatch):
    video, raw = both(robot(tmp_path / "robot", **h264("keyint=99")))
    passes.clear()
    monkeypatch.setattr(scans, "_WINDOWS", {})
    monkeypatch.setattr(scans, "_WINDOW_BYTES", 20 * 48 * 64 * 3)
    for step in range(len(raw)):
        found = video[step]
        assert torch.equal(found[TOP], raw[step][TOP])
        assert torch.equal(found["next"][TOP], raw[step]["next"][TOP])
        found["next"][TOP].zero_()
    assert len(passes) < 8
    assert max(len(frames) for _, frames in scans._WINDOWS.values()) <= 20


def test_threads_copies_and_forked_workers_get_the_same_frames(stores):
    video, raw = stores
    orders = [np.random.default_rng(seed).permutation(50)[:9] for seed in range(8)]
    with ThreadPoolExecutor(4) as threads:
        for order, found in zip(orders, threads.map(video.__getitem__, orders), strict=True):
            assert torch.equal(found[TOP], raw[order][TOP])
    part = pickle.dumps(video.select([2, 1]))
    assert len(part) < 10_000
    assert_same_data(pickle.loads(part), raw.select([2, 1]))
    loader = rlhub.ReplayBuffer(video, batch_size=10, sampler=Epochs()).dataloader(num_workers=2)
    for batch in loader:
        assert torch.equal(batch[TOP], raw[batch["index"]][TOP])


@pytest.mark.slow
def test_spawned_workers_get_the_same_frames(stores):
    video, raw = stores
    buffer = rlhub.ReplayBuffer(video, batch_size=10, sampler=Epochs())
    batches = list(buffer.dataloader(num_workers=1, multiprocessing_context="spawn"))
    assert sum(map(len, batches)) == 45  # The last step of each episode has no next observation.
    for batch in batches:
        assert torch.equal(batch[TOP], raw[batch["index"]][TOP])


def test_a_saved_view_stays_video_and_holds_only_what_it_needs(tmp_path):
    video, raw = both(robot(tmp_path / "robot", **h264()))
    for number, episodes in enumerate(([3], [4, 1, 1, 0])):
        saved = video.select(episodes).save(tmp_path / f"saved-{number}")
        assert saved.manifest["format_version"] == 2
        assert_same_data(saved, raw.select(episodes))
    assert (tmp_path / "saved-0" / BYTES).stat().st_size < (video.path / BYTES).stat().st_size / 2
    twice = rlhub.concat([video, video.select([1])]).save(tmp_path / "twice")
    assert twice.manifest["format_version"] == 2
    mixed = rlhub.concat([video, raw.select([1])]).save(tmp_path / "mixed")
    assert mixed.manifest["format_version"] == 1
    assert_same_data(twice, mixed)


def test_a_part_has_one_digest_whether_it_comes_from_the_source_or_the_cache(source, tmp_path, monkeypatch):
    direct = rlhub.load_dataset(source, images="video", max_episodes=3)
    monkeypatch.setenv("RLHUB_HOME", str(tmp_path / "other"))
    rlhub.load_dataset(source, images="video")
    assert rlhub.load_dataset(source, images="video", max_episodes=3).digest == direct.digest


def test_downloading_locking_and_verifying(hub, source, stores, cli, tmp_path):
    hub.add_repository("someone/robot", source)
    cli("download", "someone/robot", "--images", "video")
    cli("verify", "someone/robot", "--images", "video")
    cli("lock", "someone/robot", "--images", "video", "--out", tmp_path / "rlhub.lock")
    locked = rlhub.load_dataset("someone/robot", images="video", lock=tmp_path / "rlhub.lock", refresh=True)
    assert locked.digest == stores[0].digest


@pytest.mark.slow
def test_a_store_on_a_server_is_kept_as_video_or_unpacked(stores, server):
    for path in filter(lambda path: path.is_file(), stores[0].path.rglob("*")):
        server.add(f"/store/{path.relative_to(stores[0].path)}", path.read_bytes())
    video, raw = both(f"{server.url}/store/")
    assert (video.digest, raw.digest) == (stores[0].digest, stores[1].digest)


@pytest.mark.slow
def test_statistics_checks_reports_and_exports_see_the_same_frames(stores, tmp_path):
    video, raw = stores
    assert (video.stats() == raw.stats()).all()
    assert rlhub.check(video) == rlhub.check(raw)
    assert "data:image" in rlhub.report(video, tmp_path / "report.html").read_text()
    assert torch.equal(video.to_torchrl(batch_size=4)[:5][TOP], raw[:5][TOP])
    rlhub.export(video, tmp_path / "out.zarr")
    assert_same_data(rlhub.load_dataset(tmp_path / "out.zarr"), raw)


@pytest.mark.slow
@pytest.mark.parametrize("device_sampling", [False, True])
def test_training_gives_the_raw_stores_weights(stores, device_sampling):
    settings = {"steps": 3, "batch_size": 4, "hidden_sizes": (8,), "eval_episodes": 0, "frame_stack": 2}
    runs = [rlhub.train(data, "iql", device_sampling=device_sampling, **settings) for data in stores]
    assert_alike(*runs, tolerance=0)


def test_a_changed_byte_in_the_store_names_the_file_and_the_frame(tmp_path, cli):
    video, raw = both(robot(tmp_path / "robot", **h264("bframes=0")))
    end = view_behind(video).columns[TOP].leaves[0].track.ends[19]
    copy = shutil.copytree(video.path, tmp_path / "copy")
    data = bytearray((copy / BYTES).read_bytes())
    data[end - 2] ^= 1
    (copy / BYTES).chmod(0o600)
    (copy / BYTES).write_bytes(data)
    damaged, problem = rlhub.load_dataset(copy), rf"frame 19 of {FILE} \(episode 2\) is cut or changed"
    for step in (*range(18), 30):  # What is read ahead of a scan raises nothing.
        assert torch.equal(damaged[step][TOP], raw[step][TOP])
    for use in (lambda: damaged[19], lambda: damaged[22], partial(damaged.select([2]).save, tmp_path / "saved")):
        with pytest.raises(StoreError, match=problem):
            use()
    cli("verify", copy, fails=True)


@pytest.mark.parametrize("file", ["observations/observation/images/top.memmap", BYTES.replace("bytes", "packets")])
def test_an_index_that_points_outside_the_packets_is_an_error(stores, tmp_path, file):
    path = shutil.copytree(stores[0].path, tmp_path / "copy") / file
    path.chmod(0o600)
    path.write_bytes(np.int32(999).tobytes() + path.read_bytes()[4:])
    with pytest.raises(StoreError, match="names a packet that is not there"):
        rlhub.load_dataset(tmp_path / "copy")[0]


def test_damage_that_the_source_had_is_an_error_when_it_is_read(tmp_path):
    root = robot(tmp_path / "robot", **h264("bframes=0"))
    raw, packets = rlhub.load_dataset(root), rlhub.load_dataset(root, images="video")
    [packet] = view_behind(packets).columns[TOP].leaves[0].track.read(np.array([19]))
    (root / FILE).write_bytes((root / FILE).read_bytes().replace(packet, bytes(len(packet))))
    video = rlhub.load_dataset(root, images="video")
    with pytest.raises(StoreError, match=rf"frame 19 of {FILE} \(episode 2\).*The source had this damage"):
        rlhub.check(video)
    assert_same_data(video.select([0, 1, 3, 4]), raw.select([0, 1, 3, 4]))


@pytest.mark.slow
def test_frames_that_are_no_such_video_are_compressed_with_a_warning(tmp_path):
    def files(_, steps):
        return [{"bytes": file, "path": None} for file in image_files(moving_scene(len(steps)))]

    root = make_lerobot(tmp_path / "robot", (4, 3), cameras={"top": 2}, columns={"observation.still": files})
    write_video(root / FILE, moving_scene(7), codec="mpeg4")
    with pytest.warns(DataWarning) as told:
        video, raw = both(root)
    assert sorted(str(warning.message).partition(" is no AV1, H.264 or HEVC video, so ")[::2] for warning in told) == [
        ("observation.images.top", 'images="video" keeps it compressed without loss.'),
        ("observation.still", 'images="video" keeps it as the source\'s image files.'),
    ]
    assert {leaf["encoding"] for leaf in video.manifest["leaves"]} == {"raw", "text", "image", "pixel-lz"}
    assert_same_data(video, raw)


@pytest.mark.slow
def test_a_camera_may_change_its_codec_from_file_to_file(tmp_path):
    root = make_lerobot(tmp_path / "robot", (9, 9, 9), cameras={"top": 1})
    files = sorted(root.rglob("*.mp4"))
    for path, settings in zip(files, (AV1, h264(), HEVC), strict=True):
        write_video(path, moving_scene(9, 64, 64), **settings)
    assert_same_data(*both(root))
    write_video(files[1], moving_scene(9, 64, 64), codec="mpeg4")
    with pytest.warns(DataWarning), pytest.raises(FormatError, match=r'some episodes\. Load it with images="compr'):
        rlhub.load_dataset(root, images="video")
    assert_same_data(rlhub.load_dataset(root, images="compressed"), rlhub.load_dataset(root))


def test_a_plug_in_hands_over_video(source, monkeypatch):
    def read(given, _conversion):
        frames = read_video(given, FILE)
        for rows in (slice(30, 41), slice(0, 30, 3)):
            yield Episode(observations=frames[rows], infos={"again": frames[rows]}, length=len(frames[rows]) - 1)

    formats = dict(registry.formats()) | {"clips": Format(name="clips", version=1, detect=lambda _: False, read=read)}
    monkeypatch.setattr(registry, "formats", lambda: formats)
    video, raw = both(source, format="clips")
    assert (video.manifest["format_version"], raw.manifest["format_version"]) == (2, 1)
    assert np.array_equal(raw.episode(1)["next", "observation"], decoded(source / FILE)[3:30:3])
    assert np.array_equal(raw.episode(1)["next", "info", "again"], decoded(source / FILE)[3:30:3])
    assert_same_data(video, raw)


@pytest.mark.slow
def test_info_gives_the_size_for_each_choice(source, cli):
    found = {
        images: json.loads(cli("info", source, "--images", images, "--json").stdout)
        for images in ("raw", "compressed", "video")
    }
    for images, facts in found.items():
        true = {choice: other["disk_bytes"] for choice, other in found.items()}
        assert facts["disk_bytes_by_images"] == pytest.approx(true, rel=0.2)
        assert facts["disk_bytes_by_images"][images] == true[images]
    assert (
        "raw about 930.5 GB, compressed about 119.3 GB, video about 119.3 GB"
        in cli("info", "fractal20220817_data").stdout
    )


def test_a_disk_too_small_for_raw_frames_is_told_both_sizes(source, monkeypatch):
    monkeypatch.delenv("RLHUB_SKIP_SPACE_CHECK")
    usage = shutil.disk_usage(".")._replace(free=150_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(
        DiskSpaceError, match=r'images="video" the store takes about \d\d?\.\d kB instead of \d{3}\.\d kB'
    ):
        rlhub.load_dataset(source)
    assert len(rlhub.load_dataset(source, images="video")) == 50
    usage = usage._replace(free=100)
    with pytest.raises(DiskSpaceError, match=r"max_steps=\. If the estimate"):  # Resizing would leave the packets.
        rlhub.load_dataset(source, images="video", refresh=True)
    with pytest.raises(DiskSpaceError, match=r'images="video" the store takes about 119\.3 GB instead of 930\.5 GB'):
        rlhub.load_dataset("fractal20220817_data")
    with pytest.raises(DiskSpaceError, match=r"about 3\.1 GB instead of 105\.5 GB"):
        rlhub.load_dataset("lerobot/umi_cup_in_the_wild")
