import gzip
import pickle
import tracemalloc

import numpy as np
import pytest

from rlhub import list_datasets, load_dataset
from rlhub.errors import DamagedFileError, DataWarning, DownloadError, FormatError, UsageError

from support.files import npy_bytes

pytestmark = pytest.mark.filterwarnings("ignore:.*looks like a time limit")

OBSERVATIONS = "$store$_observation_ckpt.0.gz"


class Ring:
    """Writes as DQN replay's logger does. Each step's frame, action and reward hold its serial number."""

    def __init__(self, folder, capacity=20, stack=4, frame=(2, 2), dtype=np.int32):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.capacity, self.stack = folder, capacity, stack
        layouts = {"observation": (frame, dtype), "action": ((), "i4"), "reward": ((), "f4"), "terminal": ((), "u1")}
        self.store = {name: np.full((capacity, *shape), 77, kind) for name, (shape, kind) in layouts.items()}
        self.count = self.dumps = self.serial = 0
        self.episodes, self.end_rows = [], set()

    def put(self, number, terminal=0):
        for name, values in self.store.items():
            values[self.count % self.capacity] = (
                terminal if name == "terminal" else np.array(number).astype(values.dtype)
            )
        self.count += 1

    def play(self, *lengths, terminal=True, logs=True):
        for length in lengths:
            for _ in range(self.stack - 1):
                self.put(0)
            self.episodes.append(list(range(self.serial + 1, self.serial + length + 1)))
            self.serial += length
            for number in self.episodes[-1]:
                mark = self.end_rows.add if number == self.serial else self.end_rows.discard
                mark(self.count % self.capacity)
                self.put(number, terminal and number == self.serial)
                if logs and self.count % self.capacity == self.capacity - 1:
                    self.dump(self.count)
        return self

    def dump(self, count):
        parts = {f"$store$_{name}": values for name, values in self.store.items()}
        parts |= {
            "add_count": np.array(count),
            "invalid_range": np.arange(count - 1, count + self.stack) % self.capacity,
        }
        for part, values in parts.items():
            (self.folder / f"{part}_ckpt.{self.dumps}.gz").write_bytes(gzip.compress(npy_bytes(values), 1))
        self.dumps += 1
        return self

    def close(self):
        return self.dump(self.count % self.capacity)


def episodes(source, **options):
    """The serial numbers in each episode, once all fields are seen to agree on them."""
    dataset = load_dataset(source, **options)
    steps = dataset[:]
    serials = steps["action"].numpy()
    np.testing.assert_array_equal(steps["observation"][:, 0, 0], serials)
    np.testing.assert_array_equal(steps["next", "reward"][:, 0], serials)
    np.testing.assert_array_equal(steps["next", "valid"], ~steps["next", "last"])
    return [part.tolist() for part in np.split(serials, dataset.episodes["start"][1:].numpy())]


def run(start, stop):
    return list(range(start, stop + 1))


@pytest.mark.parametrize("stack", [1, 4])
@pytest.mark.parametrize("lengths", [(5, 2), (5, 50, 1, 9), (16, 4), (17, 8), (36,), (37,), (7, 230, 3)])
def test_a_run_gives_back_every_episode_in_order(tmp_path, lengths, stack):
    ring = Ring(tmp_path / "Pong/1/replay_logs", stack=stack).play(*lengths).close()
    assert episodes(tmp_path / "Pong") == ring.episodes
    dataset = load_dataset(tmp_path / "Pong")
    assert dataset.episodes["info", "is_whole"].all()
    assert (dataset[:]["next", "terminated"] == dataset[:]["next", "last"]).all()


def test_no_episode_spans_a_lap_that_was_never_dumped(tmp_path):
    # The second episode ends on row 37, so padding steps over the second lap's dump.
    Ring(tmp_path / "d").play(5, 27, 25).close()
    assert episodes(tmp_path / "d") == [run(1, 5), run(6, 13), run(33, 57)]
    dataset = load_dataset(tmp_path / "d")
    assert dataset.episodes["info", "is_whole"].tolist() == [True, False, False]
    assert dataset.episode(1)["next", "truncated"][-1]


def test_a_closing_dump_after_a_lost_lap_is_not_joined(tmp_path):
    Ring(tmp_path / "d").play(5, 27, 4).close()
    assert episodes(tmp_path / "d") == [run(1, 5), run(6, 13), run(33, 36)]


def test_checkpoints_are_chosen_by_option_or_by_file(tmp_path):
    folder = Ring(tmp_path / "d").play(25, 40).close().folder
    assert episodes(folder, format_options={"checkpoints": "1"}) == [run(17, 25), run(26, 33)]
    assert episodes(folder / "$store$_observation_ckpt.1.gz") == [run(17, 25), run(26, 33)]
    assert episodes(folder, format_options={"checkpoints": "0,3"}) == [run(1, 16), run(55, 65)]
    with pytest.raises(UsageError, match="names 4, which the source lacks"):
        load_dataset(folder, format_options={"checkpoints": "3-4"})


def test_a_limit_reads_no_later_checkpoint(tmp_path):
    folder = Ring(tmp_path / "d").play(5, 40).close().folder
    (folder / "$store$_observation_ckpt.1.gz").write_bytes(b"junk")
    assert episodes(folder, max_episodes=1) == [run(1, 5)]


def test_overlapping_training_checkpoints_give_each_step_once(tmp_path):
    ring = Ring(tmp_path / "d")
    for length in (4, 6, 9, 2, 11):
        ring.play(length, logs=False).dump(ring.count)
    assert episodes(ring.dump(ring.count).folder) == ring.episodes


def test_newer_versions_end_episodes_without_a_flag(tmp_path):
    ring = Ring(tmp_path / "d").play(3, 5, 4, 2, 6, terminal=False, logs=False)
    marks = {np.int64(row) for row in ring.end_rows}
    (ring.dump(ring.count).folder / "episode_end_indices_ckpt.0.gz").write_bytes(gzip.compress(pickle.dumps(marks)))
    assert episodes(ring.folder) == [run(9, 12), run(13, 14), run(15, 20)]
    assert not load_dataset(ring.folder)[:]["next", "terminated"].any()


def test_a_copy_of_only_the_four_arrays(tmp_path):
    folder = Ring(tmp_path / "d").play(5, 28).folder
    for path in [*folder.glob("add_count*"), *folder.glob("invalid_range*")]:
        path.unlink()
    with pytest.warns(DataWarning, match="Without add_count"):
        assert episodes(folder) == [run(1, 5), run(6, 13), run(15, 33)]


def test_a_real_step_of_zeros_is_no_padding_and_extra_arrays_are_kept(tmp_path):
    ring = Ring(tmp_path / "d")
    ring.store["priority"] = np.zeros(20)
    ring.serial = -1
    assert episodes(ring.play(3).close().folder) == [[0, 1, 2]]
    assert load_dataset(ring.folder)[:]["info", "priority"].tolist() == [0, 1, 2]


def test_the_step_limit_is_a_truncation(tmp_path, monkeypatch):
    monkeypatch.setattr("rlhub.converters._common.atari.STEP_LIMIT", 6)
    dataset = load_dataset(Ring(tmp_path / "d", frame=(84, 84), dtype=np.uint8).play(6, 5).close().folder)
    assert dataset[[5, 10]]["next", "terminated"].flatten().tolist() == [False, True]
    assert dataset.manifest["observation_space"]["dtype"] == "uint8"


def test_a_checkpoint_is_never_in_memory(tmp_path):
    ring = Ring(tmp_path / "d", capacity=1200, frame=(256, 256), dtype=np.uint8).play(*[20] * 52).close()
    tracemalloc.start()
    try:
        assert len(load_dataset(ring.folder, image_size=16)) == 52 * 20
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < ring.store["observation"].nbytes / 2


@pytest.mark.parametrize(
    ("name", "damage", "error", "message"),
    [
        (OBSERVATIONS, lambda data: data[:-3], DamagedFileError, "observation_ckpt.0.gz is cut short"),
        (OBSERVATIONS, lambda data: data[:-8] + bytes(8), DamagedFileError, "observation_ckpt.0.gz is corrupt"),
        (OBSERVATIONS, lambda data: gzip.compress(gzip.decompress(data)[:-200]), DamagedFileError, "the 20 rows"),
        (OBSERVATIONS, lambda _: gzip.compress(b"junk" * 9), DamagedFileError, "observation_ckpt.0.gz: .*npy"),
        ("$store$_reward_ckpt.0.gz", None, FormatError, "reward_ckpt.0.gz is missing"),
        ("$store$_reward_ckpt.0.gz", lambda _: npy_bytes(np.zeros(7)), FormatError, r"reward_ckpt.0.gz has the shape"),
        ("$store$_action_ckpt.0.gz", lambda _: npy_bytes(np.ones(20, int)), FormatError, "episode 0: .*rows of zeros"),
    ],
)
def test_damaged_checkpoints(tmp_path, name, damage, error, message):
    path = Ring(tmp_path / "d").play(5, 2).close().folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(error, match=message):
        load_dataset(path.parent)


def test_several_runs_are_refused(tmp_path):
    for number in "12":
        Ring(tmp_path / "Pong" / number).play(5).close()
    with pytest.raises(FormatError, match=r"several runs \(1/, 2/\)"):
        load_dataset(tmp_path / "Pong")


def test_the_ids_are_withdrawn_and_point_elsewhere(mirror):
    specs = list_datasets("dqn_replay:*")
    assert len(specs) == 300
    assert all(spec.withdrawn for spec in specs)
    with pytest.raises(DownloadError, match=r"is closed\. Load rlu_atari/Pong_run_5.*local copy"):
        load_dataset("Pong/5")
    with pytest.raises(DownloadError, match=r"RL Unplugged lacks this game.*local copy"):
        load_dataset("Skiing/1")
    assert not mirror.seen
