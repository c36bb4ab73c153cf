"""Every sampler and option, against a reference that reads plain lists one step at a time."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlhub
from rlhub.errors import UsageError
from rlhub.samplers import Epochs, Goals, Offsets, Prioritized, Slices, Uniform

from support.episodes import numbered_episode
from support.stored import leaves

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

    def valid_indices(self, layout):
        def may_draw(e, t):
            if isinstance(layout, Slices):
                return layout.pad or t + layout.length <= self.length(e)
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

    def drawn(self, layout, index, goal):
        e, t = self.places[index]

        def around(offsets):
            inside = [0 <= t + offset < self.length(e) for offset in offsets]
            return [self.row(e, min(max(t + offset, 0), self.length(e) - 1), goal) for offset in offsets], inside

        if isinstance(layout, Slices):
            rows, inside = around(range(layout.length))
            return {key: [row[key] for row in rows] for key in rows[0]} | ({"mask": inside} if layout.pad else {})
        row = self.row(e, t, goal)
        for key, offsets in OFFSETS.items() if getattr(layout, "offsets", None) else ():
            rows, row[f"mask.{key}"] = around(offsets)
            row[key] = [moved[key] for moved in rows]
        return row


layouts = st.none() | st.builds(Slices, st.integers(1, 4), pad=st.booleans()) | st.just(Offsets(OFFSETS))
layouts |= st.sampled_from([Goals(), Goals(future=0.5, final=0.5, geometric=0.5), Goals(offsets=OFFSETS)])


@settings(max_examples=250)
@given(
    episode_lists(),
    layouts,
    st.sampled_from([lambda over: over or Uniform(), Epochs, Prioritized]),
    st.integers(1, 4),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from(["numpy", "compiled", "on a device"]),
    st.booleans(),
)
def test_against_the_reference(tmp_path, episodes, layout, order, n_step, stack, next_action, path, as_view):
    ds = rlhub.from_episodes(episodes, tmp_path / "store", overwrite=True)
    if as_view:
        ds, episodes = rlhub.concat([ds.select(slice(None, None, -1)), ds.select([0])]), [*episodes[::-1], episodes[0]]
    reference = Reference(episodes, n_step, stack, next_action, isinstance(layout, Goals))
    valid_indices = reference.valid_indices(layout)
    keys = [*reference.row(0, 0, (0, 0) if reference.has_goals else None)]
    options = {"sampler": order(over=layout), "keys": keys, "n_step": n_step, "gamma": GAMMA, "frame_stack": stack}
    if not valid_indices:
        with pytest.raises(UsageError, match="has no"):
            rlhub.ReplayBuffer(ds, 6, **options)
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlhub.replay.batch_source._CHUNK_BATCHES", 2)
        patch.setattr("rlhub.replay.placement.COMPILED_FROM_STEPS", 0 if path == "compiled" else 10**9)
        patch.setattr("rlhub.replay.placement.free_bytes", lambda _device: 10**9)
        buffer = rlhub.ReplayBuffer(ds, 6, device="cpu" if path == "on a device" else None, **options)

    assert len(buffer) == len(valid_indices)
    starts = []
    for batch in buffer if order is Epochs else itertools.islice(buffer, 3):
        assert batch.batch_size[1:] == ((layout.length,) if isinstance(layout, Slices) else ())
        found = {name: values.tolist() for name, values in leaves(batch).items()}
        assert found.pop("priority_weight", None) == ([1] * 6 if order is Prioritized else None)
        for row in range(len(batch)):
            starts.append(int(np.ravel(found["index"][row])[0]))
            goal = reference.places[found["goal_index"][row]] if reference.has_goals else None
            assert {key: values[row] for key, values in found.items()} == reference.drawn(layout, starts[-1], goal)
    assert sorted(starts) == valid_indices if order is Epochs else set(starts) <= set(valid_indices)
