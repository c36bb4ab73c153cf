import gzip

import numpy as np
import pytest

from benchmarks.writers.images import image_files, pixels
from benchmarks.writers.tfrecords import read_shard, shard_bytes
from rlhub import list_datasets, load_dataset
from rlhub.errors import DamagedFileError, DataWarning, FormatError, UsageError

from support.stored import flat

BUCKET = "https://storage.googleapis.com/rl_unplugged"
RNG = np.random.default_rng(0)


def packed(*records):
    return gzip.compress(shard_bytes(records), 1)


def write(folder, shards):
    for name, records in shards.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(packed(*records))
    return folder


def load_one(tmp_path, *records, **options):
    return load_dataset(write(tmp_path / "d", {"train-00000-of-00001": records}), **options)


def control(number=0, last_discount=1.0, **changes):
    return {
        "observation/position": np.arange(12.0),
        "observation/velocity": np.arange(8.0),
        "action": np.array([0.25, 0.5, 0.75, 0]),
        "reward": np.array([np.nan, 1, 2, 3]),
        "discount": np.array([np.nan, 1, 1, last_discount]),
        "step_type": np.array([0.0, 1, 1, 2]),
        "episode_id": np.array(number),
    } | changes


def atari(number=0, steps=3, last_discount=0.0, side=84):
    return {
        "observations": image_files([np.full((side, side), number, np.uint8)]) * steps,
        "actions": np.arange(steps) % 6,
        "unclipped_rewards": np.ones(steps),
        "clipped_rewards": np.ones(steps),
        "discounts": np.r_[np.ones(steps - 1), last_discount],
        "episode_idx": np.array(number),
    }


def sample(samples, name):
    """A sample's dataset, which its folder and its file give alike, and its record as protobuf reads it."""
    file = next((samples / "rl-unplugged" / name).rglob("*-of-*"))
    dataset = load_dataset(file.parents[1])
    assert load_dataset(file).digest == dataset.digest
    (lists,) = read_shard(gzip.decompress(file.read_bytes()))
    return dataset, lists


def test_the_atari_sample_value_for_value(samples):
    dataset, lists = sample(samples, "atari-asterix")
    steps = dataset[:]
    assert (len(dataset), dataset.episodes["return"].tolist()) == (310, [17])
    np.testing.assert_array_equal(steps["observation"], pixels(lists["observations"]), strict=True)
    assert flat(steps["action"]) == flat(lists["actions"])
    assert flat(steps["next", "reward"]) == flat(lists["unclipped_rewards"])
    assert flat(steps["next", "terminated"]) == flat(~steps["next", "valid"]) == [False] * 309 + [True]
    for fact in ("episode_idx", "checkpoint_idx", "episode_return", "clipped_episode_return"):
        assert flat(dataset.episodes["info", fact]) == flat(lists[fact])


def test_the_control_sample_value_for_value(samples):
    dataset, lists = sample(samples, "cartpole-swingup")
    steps = dataset[:]
    assert dataset.episodes["return"].item() == pytest.approx(861.035853)
    for name, width in (("position", 3), ("velocity", 2)):
        rows = lists[f"observation/{name}"].reshape(1001, width)
        np.testing.assert_array_equal(steps["observation", name], rows[:-1], strict=True)
        np.testing.assert_array_equal(steps["next", "observation", name], rows[1:])
    assert flat(steps["action"]) == flat(lists["action"][:-1])
    assert flat(steps["next", "reward"]) == flat(lists["reward"][1:])
    assert not steps["next", "terminated"].any()
    assert flat(dataset.episodes["info", "episode_id"]) == flat(lists["episode_id"])


def test_atari_endings(tmp_path):
    dataset = load_one(tmp_path, atari(side=1), atari(last_discount=1.0, side=1), atari(steps=27_000, side=1))
    ends = dataset[dataset.episodes["length"].cumsum(0) - 1]
    assert flat(ends["next", "terminated"]) == [True, False, False]
    assert flat(ends["next", "truncated"]) == [False, True, True]


def test_locomotion_has_raw_frames_and_terminations(tmp_path):
    frames = RNG.integers(0, 256, (4, 64, 64, 3), np.uint8)
    camera = {"observation/walker/egocentric_camera": [frame.tobytes() for frame in frames]}
    steps = load_one(tmp_path, control(last_discount=0.0, **camera))[:]
    np.testing.assert_array_equal(steps["next", "observation", "walker", "egocentric_camera"], frames[1:], strict=True)
    assert flat(steps["next", "reward"]) == [1, 2, 3]
    assert flat(steps["next", "terminated"]) == [False, False, True]
    assert not steps["next", "truncated"].any()


def test_dmlab_is_put_in_rgb_order(tmp_path):
    frames = RNG.integers(0, 256, (4, 72, 96, 3), np.uint8)
    lists = {
        "observations_pixels": image_files(frames[..., ::-1]),
        "observations_action": np.eye(15)[[0, 14, 2, 3]],
        "observations_reward": np.array([0.0, 1, 0, 2]),
        "actions": np.array([14, 2, 3, 0]),
        "rewards": np.array([1.0, 0, 2, 0]),
        "discounted_rewards": np.ones(4),
        "discounts": np.ones(4),
    }
    steps = load_one(tmp_path, lists)[:]
    np.testing.assert_array_equal(steps["next", "observation", "pixels"], frames[1:])
    assert flat(steps["action"]) == flat(steps["next", "observation", "last_action"].argmax(1)) == [14, 2, 3]
    assert flat(steps["next", "reward"]) == [1, 0, 2]
    assert flat(steps["next", "truncated"]) == [False, False, True]
    with pytest.warns(DataWarning, match="Some rewards differ"):
        load_one(tmp_path / "shifted", lists | {"rewards": lists["observations_reward"]})


def test_a_record_whose_first_key_fills_the_head_is_detected(tmp_path):
    lists = atari(steps=12) | {"observations": image_files(RNG.integers(0, 256, (12, 84, 84), np.uint8))}
    (tmp_path / "renamed").write_bytes(packed(lists))
    assert len(load_dataset(tmp_path / "renamed")) == 12


def test_runs_and_shards_are_chosen(tmp_path):
    shards = {f"Pong/run_{run}-{n:05}-of-00003": [atari(10 * run + n)] for run in (1, 2) for n in range(3)}
    folder = write(tmp_path / "d", shards)

    def chosen(**options):
        return flat(load_dataset(folder, **options).episodes["info", "episode_idx"])

    assert chosen(split="run_2") == chosen(split="Pong/run_2") == [20, 21, 22]
    assert chosen(split="run_1", format_options={"shards": "1-2"}) == [11, 12]
    assert chosen(split="run_1", format_options={"shards": [2, 0]}) == [10, 12]
    for options, message in (
        ({}, "several datasets: Pong/run_1 .* split="),
        ({"split": "run_3"}, "Unknown split"),
        ({"split": "run_1", "format_options": {"shards": "2-99999999999"}}, "names 3, which the source lacks"),
        ({"split": "run_1", "format_options": {"shards": "last"}}, "numbers and ranges"),
    ):
        with pytest.raises(UsageError, match=message):
            chosen(**options)


def test_a_shard_without_bytes_is_named(tmp_path):
    shards = {"train-00000-of-00003": [], "train-00001-of-00003": [control()], "train-00002-of-00003": [control()]}
    folder = write(tmp_path / "d", shards)
    (folder / "train-00002-of-00003").write_bytes(b"")
    with pytest.warns(DataWarning, match="00002-of-00003 has no bytes") as caught:
        assert len(load_dataset(folder)) == 3
    assert len(caught) == 1


def test_empty_and_missing_shards(tmp_path):
    folder = write(tmp_path / "d", {"train-00000-of-00009": [], "train-00004-of-00009": [control()]})
    with pytest.warns(DataWarning, match="Only 2 of the 9 shards"):
        assert len(load_dataset(folder)) == 3


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        (control(action=np.ones(5)), "action should have 4 rows"),
        (control(reward=np.ones(8)), "reward should have 4 numbers"),
        (control(step_type=np.array([0.0, 2, 0, 1])), "step_type puts a boundary on row 1"),
        (control(**{"observation/camera": [b"x"] * 4}), "observation/camera has 4 bytes"),
        (atari() | {"observations": atari()["observations"][:2]}, "observations should have 3 images"),
        (atari() | {"observations": [b"junk"] * 3}, "observation: an image is cut short"),
        ({key: values for key, values in atari().items() if key != "discounts"}, "lacks 'discounts'"),
        ({"o_t": [RNG.bytes(99)], "a_t": np.array(1)}, "shuffled transitions"),
    ],
)
def test_bad_records_are_named(tmp_path, lists, message):
    with pytest.raises(FormatError, match=f"train-00000-of-00001, record 0: .*{message}"):
        load_one(tmp_path, lists)


def test_a_cut_shard(tmp_path):
    (tmp_path / "shard").write_bytes(packed(control(), control())[:-5])
    with pytest.raises(DamagedFileError, match="shard is cut short"):
        load_dataset(tmp_path / "shard")


def test_a_whole_id_from_a_mirror(mirror):
    for shard in range(100):
        url = f"{BUCKET}/dm_control_suite_episodes/cartpole_swingup/train-{shard:05}-of-00100"
        mirror.add(url, packed(*[control(shard)] * (shard % 40 == 1)))
    dataset = load_dataset("rlu_control_suite/cartpole_swingup", split="train")
    assert flat(dataset.episodes["info", "episode_id"]) == [1, 41, 81]
    assert dataset.normalized_score(500) == 50
    assert len(mirror.gets()) == 100


def test_limits_fetch_only_the_shards_that_they_need(mirror):
    for shard in range(49):
        mirror.add(f"{BUCKET}/atari_episodes_ordered/Gravitar/run_2-{shard:05}-of-00049", packed(atari(shard)))
    dataset = load_dataset("rlu_atari/Gravitar_run_2", max_episodes=2)
    assert dataset.manifest["action_space"]["n"] == 18
    assert dataset.normalized_score(3351.4) == pytest.approx(100)
    late = load_dataset("rlu_atari/Gravitar_run_2", keys="observation", format_options={"shards": 48})
    assert flat(late.episodes["info", "episode_idx"]) == [48]
    assert [seen.path[-14:-9] for seen in mirror.gets()] == ["00000", "00001", "00048"]


def test_the_registry():
    counts = {"atari": 46 * 5, "control_suite": 9, "locomotion": 7, "dmlab_*": 21}
    assert {suite: len(list_datasets(f"rlu_{suite}/*")) for suite in counts} == counts
    (spec,) = list_datasets("rlu_dmlab_seekavoid_arena01/snapshot_1_eps_0.25")
    assert spec.urls == [f"{BUCKET}/dmlab/seekavoid_arena_01/snapshot_1_eps_0.25/"]
