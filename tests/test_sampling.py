"""Every sampler and option, against a reference that reads plain lists one step at a time."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from makers import numbered_episode, numbered_episodes

import rlhub
from rlhub.errors import UsageError
from rlhub.samplers import Epochs, Goals, Offsets, Prioritized, Slices, Uniform

GAMMA = 0.5
OFFSETS = {"observation.state": (-2, 0, 1), "action": (0, 1, 2)}


@st.composite
def episode_lists(draw):
    episodes = []
    for number in range(draw(st.integers(1, 5))):
        length, ending = draw(st.integers(1, 7)), draw(st.sampled_from(["terminated", "truncated", None]))
        episode = numbered_episode(number, length, ending=ending, final_known=draw(st.booleans()))
        episode["terminations"][draw(st.lists(st.integers(0, length - 1), max_size=2))] = True
        state = np.tile(episode["observations"], 3)
        episodes.append(episode | {"observations": {"state": state, "word": [f"é{e}.{t}" for e, t in state[:, :2]]}})
    return episodes


@dataclass
class Reference:
    episodes: list
    n_step: int
    stack: int
    next_action: bool
    has_goals: bool

    def __post_init__(self):
        self.places = [(e, t) for e, episode in enumerate(self.episodes) for t in range(len(episode["rewards"]))]

    def length(self, e):
        return len(self.episodes[e]["rewards"])

    def seen(self, e, t, name):
        rows = self.episodes[e]["observations"][name]
        frames = [np.asarray(rows[min(max(t - back, 0), len(rows) - 1)]).tolist() for back in range(self.stack)]
        return frames[::-1] if self.stack > 1 else frames[0]

    def is_known(self, e, t):
        return t + 1 < len(self.episodes[e]["observations"]["word"])

    def has_successor(self, e, t):
        return t + 1 < self.length(e) if self.next_action else self.is_known(e, t)

    def signals(self, e, t, goal):
        episode = self.episodes[e]
        terminated = (e, t) == goal if self.has_goals else episode["terminations"][t]
        truncated = episode["truncations"][t] or (t + 1 == self.length(e) and not terminated)
        return terminated - 1.0 if self.has_goals else episode["rewards"][t], terminated, truncated

    def drawable(self, shape):
        def may_draw(e, t):
            if isinstance(shape, Slices):
                return shape.pad or t + shape.length <= self.length(e)
            return self.has_successor(e, t) or (not self.has_goals and self.episodes[e]["terminations"][t])

        return [index for index, place in enumerate(self.places) if may_draw(*place)]

    def row(self, e, t, goal):
        end, (total, terminated, truncated) = t, self.signals(e, t, goal)
        while end + 1 - t < self.n_step and not terminated and not truncated:
            following = self.signals(e, end + 1, goal)
            if not self.has_successor(e, end + 1) and not following[1]:
                break
            end, (reward, terminated, truncated) = end + 1, following
            total += GAMMA ** (end - t) * reward
        episode = self.episodes[e]
        row = {
            "action": episode["actions"][t].tolist(),
            "episode": e,
            "index": self.places.index((e, t)),
            "return_to_go": [sum(GAMMA**k * reward for k, reward in enumerate(episode["rewards"][t:]))],
            "steps_to_next_obs": [end + 1 - t],
            "next.reward": [total],
            "next.discount": [0 if terminated else GAMMA ** (end + 1 - t)],
            "next.terminated": [terminated],
            "next.truncated": [truncated],
            "next.done": [terminated or truncated],
            "next.valid": [self.is_known(e, end)],
            "next.last": [end + 1 == self.length(e)],
        }
        if self.next_action:
            row["next.action"] = episode["actions"][min(end + 1, self.length(e) - 1)].tolist()
        for name in ("state", "word"):
            row |= {
                f"observation.{name}": self.seen(e, t, name),
                f"next.observation.{name}": self.seen(e, end + 1, name),
            }
            if goal:
                row |= {f"goal.{name}": self.seen(*goal, name), "goal_index": self.places.index(goal)}
        return row

    def drawn(self, shape, index, goal):
        e, t = self.places[index]

        def around(offsets):
            inside = [0 <= t + offset < self.length(e) for offset in offsets]
            return [self.row(e, min(max(t + offset, 0), self.length(e) - 1), goal) for offset in offsets], inside

        if isinstance(shape, Slices):
            rows, inside = around(range(shape.length))
            return {key: [row[key] for row in rows] for key in rows[0]} | ({"mask": inside} if shape.pad else {})
        row = self.row(e, t, goal)
        for key, offsets in OFFSETS.items() if isinstance(shape, Offsets) else ():
            rows, row[f"mask.{key}"] = around(offsets)
            row[key] = [moved[key] for moved in rows]
        return row


shapes = st.none() | st.builds(Slices, st.integers(1, 4), pad=st.booleans()) | st.just(Offsets(OFFSETS))
shapes |= st.sampled_from([Goals(), Goals(future=0.5, final=0.5, geometric=0.5)])


@settings(max_examples=250)
@given(
    episode_lists(),
    shapes,
    st.sampled_from([lambda over: over or Uniform(), Epochs, Prioritized]),
    st.integers(1, 4),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from(["numpy", "compiled", "on a device"]),
    st.booleans(),
)
def test_against_the_reference(tmp_path, episodes, shape, order, n_step, stack, next_action, path, as_view):
    ds = rlhub.from_episodes(episodes, tmp_path / "store", overwrite=True)
    if as_view:
        ds, episodes = rlhub.concat([ds.select(slice(None, None, -1)), ds.select([0])]), [*episodes[::-1], episodes[0]]
    reference = Reference(episodes, n_step, stack, next_action, isinstance(shape, Goals))
    drawable = reference.drawable(shape)
    keys = [*reference.row(0, 0, (0, 0) if reference.has_goals else None)]
    options = {"sampler": order(over=shape), "keys": keys, "n_step": n_step, "gamma": GAMMA, "frame_stack": stack}
    if not drawable:
        with pytest.raises(UsageError, match="has no"):
            rlhub.ReplayBuffer(ds, 6, **options)
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlhub.replay.batches._RUN_BATCHES", 2)
        patch.setattr("rlhub.replay.placement.COMPILED_FROM_STEPS", 0 if path == "compiled" else 10**9)
        patch.setattr("rlhub.replay.placement.free_bytes", lambda _device: 10**9)
        buffer = rlhub.ReplayBuffer(ds, 6, device="cpu" if path == "on a device" else None, **options)

    assert len(buffer) == len(drawable)
    starts = []
    for batch in buffer if order is Epochs else itertools.islice(buffer, 3):
        assert batch.batch_size[1:] == ((shape.length,) if isinstance(shape, Slices) else ())
        found = {
            ".".join(key) if isinstance(key, tuple) else key: v.tolist()
            for key, v in batch.items(True, True, is_leaf=is_leaf)
        }
        assert found.pop("priority_weight", None) == ([1] * 6 if order is Prioritized else None)
        for row in range(len(batch)):
            starts.append(int(np.ravel(found["index"][row])[0]))
            goal = reference.places[found["goal_index"][row]] if reference.has_goals else None
            assert {key: values[row] for key, values in found.items()} == reference.drawn(shape, starts[-1], goal)
    assert sorted(starts) == drawable if order is Epochs else set(starts) <= set(drawable)


def is_leaf(kind):
    return kind.__name__ != "TensorDict"


@pytest.fixture
def ds(tmp_path):
    return rlhub.from_episodes(numbered_episodes(10, 30, 60), tmp_path / "store")


def drawn(buffer, key="index", batches=20):
    return torch.cat([buffer.sample()[key] for _ in range(batches)]).numpy()


def test_the_usual_keys_and_dtypes(tmp_path):
    episode = {"observations": np.zeros((3, 2)), "actions": [0, 1], "rewards": np.ones(2, np.float16)}
    ds = rlhub.from_episodes([episode], tmp_path / "store")
    batch = rlhub.ReplayBuffer(ds, batch_size=5).sample()
    flag = (5, 1), torch.bool
    assert {key: (tuple(value.shape), value.dtype) for key, value in batch.flatten_keys().items()} == {
        **dict.fromkeys(["observation", "next.observation"], ((5, 2), torch.float32)),
        **dict.fromkeys(["action", "index"], ((5,), torch.int64)),
        **dict.fromkeys(["next.terminated", "next.truncated", "next.done"], flag),
        "next.reward": ((5, 1), torch.float32),
    }
    for dtype in (None, torch.bfloat16):
        assert rlhub.ReplayBuffer(ds, dtype=dtype).sample()["observation"].dtype == (dtype or torch.float64)
    assert set(rlhub.ReplayBuffer(ds, keys="action").sample().keys()) == {"action", "index"}


@pytest.mark.parametrize(("ending", "discount"), [("truncated", 0.25), ("terminated", 0)])
def test_n_step_at_an_ending(tmp_path, ending, discount):
    ds = rlhub.from_episodes([numbered_episode(0, 2, ending=ending) | {"rewards": [1, 1]}] * 2, tmp_path / "store")
    batch = rlhub.ReplayBuffer(ds, n_step=3, gamma=0.5).sample()
    first = batch[batch["index"] == 0][0]["next"]
    assert (first["reward"], first["discount"], first["observation"].tolist()) == (1.5, discount, [0, 2])


def test_without_next_observations_every_step_is_drawn(tmp_path):
    ds = rlhub.from_episodes(numbered_episodes(2, 2, final_known=False), tmp_path / "store")
    assert set(drawn(rlhub.ReplayBuffer(ds))) == {0, 2}
    assert set(drawn(rlhub.ReplayBuffer(ds, keys=["observation", "action"]))) == {0, 1, 2, 3}


def test_steps_and_windows_are_equally_likely(ds):
    assert np.bincount(drawn(rlhub.ReplayBuffer(ds, 5000))) == pytest.approx([1000] * 100, rel=0.15)
    counts = np.bincount(drawn(rlhub.ReplayBuffer(ds, 2600, sampler=Slices(20)))[:, 0])
    assert counts[counts > 0] == pytest.approx([1000] * (11 + 41), rel=0.15)


def test_goal_proportions(tmp_path):
    ds = rlhub.from_episodes(numbered_episodes(*[500] * 20), tmp_path / "store")

    def goals(**options):
        batch = rlhub.ReplayBuffer(ds, 50_000, sampler=Goals(**options)).sample()
        index, goal = batch["index"].numpy(), batch["goal_index"].numpy()
        return index, goal, (goal - index)[index % 500 < 100]

    index, goal, _ = goals(current=0.1, future=0.2, final=0.3, random=0.4)
    assert (goal == index).mean() == pytest.approx(0.1, abs=0.01)
    assert (goal == index // 500 * 500 + 499).mean() == pytest.approx(0.3, abs=0.01)
    assert (goal // 500 != index // 500).mean() == pytest.approx(0.4 * 19 / 20, abs=0.01)
    index, goal, ahead = goals(future=1)
    assert (goal // 500 == index // 500).all()
    assert (ahead.min(), ahead.mean()) == (1, pytest.approx(225, rel=0.03))
    assert np.bincount(goals(future=1, geometric=0.5)[2])[:4] / len(ahead) == pytest.approx(
        [0, 0.5, 0.25, 0.125], abs=0.02
    )


@pytest.mark.parametrize("size", [1, 8, 9, 64, 65, 700])
def test_priorities_give_probabilities_and_weights(tmp_path, size):
    ds = rlhub.from_episodes(numbered_episodes(size), tmp_path / "store")
    buffer = rlhub.ReplayBuffer(ds, 20_000, sampler=Prioritized(alpha=0.5, beta=0.7))
    priorities = np.random.default_rng(0).uniform(0.1, 10, size)
    buffer.update_priority(np.arange(size), 1e9)
    for part in np.array_split(np.arange(size), 50):
        buffer.update_priority(part, torch.tensor(priorities[part, None]))
    chances = priorities**0.5 / (priorities**0.5).sum()
    assert np.abs(np.bincount(drawn(buffer)) - chances * 400_000).max() < 5 * (chances.max() * 400_000) ** 0.5
    batch = buffer.sample()
    np.testing.assert_allclose(batch["priority_weight"], (chances.min() / chances[batch["index"]]) ** 0.7, rtol=1e-5)


def test_priorities_of_windows_annealing_and_bad_updates(ds):
    buffer = rlhub.ReplayBuffer(ds, 400, sampler=Prioritized(alpha=1, beta=0, anneal_batches=2, over=Slices(3)))
    buffer.update_priority([[41, 42, 43], [9, 9, 9]], [[0, 93, 0], [1e9] * 3])  # No window starts at 9.
    batches = [buffer.sample() for _ in range(4)]
    assert (batches[0]["index"][:, 0] == 41).float().mean() == pytest.approx(0.5, abs=0.1)
    assert [float(batch["priority_weight"].min()) for batch in batches] == pytest.approx([1, 93**-0.5, 1 / 93, 1 / 93])
    for index, priority in (
        ([0], [np.nan]),
        ([0], [-1]),
        ([[0, 1, 2]], [[1, -1, 1]]),
        ([0, 1], [1, 2, 3]),
        ([100], [1]),
    ):
        with pytest.raises(rlhub.RlhubError):
            buffer.update_priority(index, priority)
    with pytest.raises(UsageError, match="Prioritized"):
        rlhub.ReplayBuffer(ds).update_priority([0], [1])


@pytest.mark.parametrize("sampler", [Uniform(), Epochs(), Prioritized(), Slices(2), Goals()], ids=repr)
def test_datasets_mix_in_the_given_ratio(ds, sampler):
    buffer = rlhub.ReplayBuffer([ds.select([n]) for n in range(3)], 50, weights=[6, 3, 1], sampler=sampler)
    batch = torch.cat([buffer.sample() for _ in range(40)])
    assert (batch["observation"] == buffer.dataset[batch["index"]]["observation"]).all()
    origins = batch["observation"].reshape(2000, -1)[:, 0].long()
    assert origins.bincount().tolist() == pytest.approx([1200, 600, 200], abs=2)
    assert len(batch["index"].unique()) > 90


def test_normalisation_uses_the_views_statistics(tmp_path):
    rows = np.stack([1e8 + np.random.default_rng(0).normal(size=101), np.ones(101)], axis=1)
    episodes = [
        {"observations": {"state": seen, "count": np.arange(101)}, "actions": seen[1:]} for seen in (rows * 0, rows)
    ]
    view = rlhub.from_episodes(episodes, tmp_path / "store").select([1])
    batch = rlhub.ReplayBuffer(view, normalize=True, frame_stack=2).sample()
    expected = (rows - rows[:100].mean(0)) / [rows[:100, 0].std(), 1]
    np.testing.assert_allclose(batch["next", "observation", "state"][:, 1], expected[batch["index"] + 1], atol=1e-5)
    assert (batch["observation", "count"][:, 1] == batch["index"]).all()
    assert batch["action"].max() > 1e7 > rlhub.ReplayBuffer(view, normalize=["action"]).sample()["action"].max()


@pytest.mark.parametrize(("shape", "axis"), [((3, 9, 12), 1), ((9, 12, 3), 0), ((9, 12), 0)])
def test_random_shift_moves_a_whole_stack_and_repeats_edges(tmp_path, shape, axis):
    frames = np.random.default_rng(0).integers(0, 256, (6, *shape), np.uint8)
    ds = rlhub.from_episodes([{"observations": frames}], tmp_path / "store")
    plain, moved = (rlhub.ReplayBuffer(ds, 200, frame_stack=2, random_shift=most).sample() for most in (0, 2))
    shifts = {}
    for key in ("observation", ("next", "observation")):
        for before, after in zip(plain[key].numpy(), moved[key].numpy(), strict=True):
            (shift,) = [
                (down, across)
                for down, across in itertools.product(range(-2, 3), repeat=2)
                if np.array_equal(
                    after,
                    before.take(np.arange(9) + down, axis + 1, mode="clip").take(
                        np.arange(12) + across, axis + 2, mode="clip"
                    ),
                )
            ]
            shifts.setdefault(key, []).append(shift)
    assert len(set(shifts["observation"])) == 25
    assert shifts["observation"] != shifts["next", "observation"]


@pytest.mark.parametrize("parts", [1, 2])
def test_a_batch_is_the_callers_own(tmp_path, parts):
    frames = np.random.default_rng(0).integers(1, 256, (40, 64, 64), np.uint8)
    ds = rlhub.concat(
        [rlhub.from_episodes([{"observations": frames, "rewards": np.ones(39)}], tmp_path / "store")] * parts
    )
    for size in (4, 300):
        buffer, kept = rlhub.ReplayBuffer(ds, size), []
        for number in range(150):
            batch = buffer.sample()
            if number % 7 == 0:  # Only a view of an array over the tensor survives.
                kept.append((batch["observation"].numpy()[1:], frames[batch["index"][1:] % 39]))
            else:
                assert (batch["next", "observation"].numpy() == frames[batch["index"] % 39 + 1]).all()
                batch.zero_()
        assert all(np.array_equal(*pair) for pair in kept)
    batch = buffer.sample()
    batch["next", "terminated"].fill_(True)
    assert not batch["next", "done"].all()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"sampler": Slices(61)}, "longest episode has 60"),
        ({"keys": ["next.rewrd"]}, "Did you mean next.reward"),
        ({"sampler": Offsets({"actoin": [0]})}, "Did you mean action"),
        ({"sampler": Slices}, "one of rlhub.samplers"),
        ({"sampler": Epochs(drop_last=True)}, "too few"),
        ({"n_step": 0}, "n_step"),
        ({"gamma": 1.5}, "gamma"),
        ({"weights": [1, 2]}, "weights"),
        ({"random_shift": 4}, "no uint8 images"),
        ({"device": "nowhere"}, "device"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
    ],
)
def test_mistakes_fail_at_construction(ds, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        rlhub.ReplayBuffer(ds, **options)


def test_an_empty_view_and_bad_samplers(ds):
    with pytest.raises(UsageError, match="empty"):
        rlhub.ReplayBuffer(ds.select([]))
    for make in (
        lambda: Slices(0),
        lambda: Goals(future=0.5),
        lambda: Offsets({"action": []}),
        lambda: Epochs(over=Uniform()),
    ):
        with pytest.raises(UsageError):
            make()
