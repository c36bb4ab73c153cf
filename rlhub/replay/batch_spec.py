"""What a buffer reads for the steps that were drawn: its keys, and which steps may be drawn for them."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from rlhub.core.episode import ACTION, INFO_INPUTS, NEXT, OBSERVATION, REWARD, SEEN
from rlhub.core.trees import Array, Key, KeyLike, covers, dotted, key_list, keys_by_name
from rlhub.dataset.columns import Column, Layout
from rlhub.dataset.gather import Steps, all_keys, answered, row_bytes, transition_keys, widened
from rlhub.dataset.sampleable import steps_with_successor
from rlhub.dataset.view import View, match_keys
from rlhub.errors import UsageError
from rlhub.replay.goals import OTHER_GOALS, WAYPOINT, GoalSteps, goal_groups, group_size, index_key, waypoint_info_group
from rlhub.replay.n_step import Span, span_of
from rlhub.samplers import Goals
from rlhub.samplers.base import SampleLayout
from rlhub.store.reader import Leaf

_RETURN_TO_GO: Key = ("return_to_go",)
_N_STEP_KEYS: list[Key] = [("steps_to_next_obs",), ("next", "discount")]


def source_of(key: Key) -> Key:
    """The column that a batch key shows: a next observation and a goal are observations too."""
    if size := group_size(key):
        return OBSERVATION + key[size:]
    return key[2:] if _is_waypoint_info(key) else key[1:] if key[:1] == NEXT else key


def _is_waypoint_info(key: Key) -> bool:
    return key[:1] == OTHER_GOALS and key[2:3] == INFO_INPUTS


def info_keys(columns: Iterable[Key], goals: Goals | None) -> list[Key]:
    """The batch keys of these `info_inputs`: at the step, after it, and at any waypoints."""
    names = goals.others or () if goals and goals.waypoint_steps else ()
    groups = [INFO_INPUTS, NEXT + INFO_INPUTS, *map(waypoint_info_group, names)]
    return [group + key[1:] for key in columns for group in groups]


class Gather:
    """The keys of a buffer's batches, and how each is read around a drawn step."""

    def __init__(
        self,
        view: View,
        layout: SampleLayout | None,
        keys: str | Iterable[KeyLike] | None,
        *,
        n_step: int,
        gamma: float,
        frame_stack: int,
    ) -> None:
        self.view = view
        layout = layout or SampleLayout()
        self.window, self.goals, self._key_offsets = layout.window, layout.goals, layout.key_offsets
        self._gamma, self._frame_stack = gamma, frame_stack
        # No span outlasts its episode, and a device works through every step that one may take.
        self._n_step = n_step if n_step <= 2 else min(n_step, int(view.lengths.max(initial=2)))
        self.discounts = float(gamma) ** np.arange(self._n_step + 1)
        self._has_rewards = REWARD in view.columns or self.goals is not None
        self.keys = self._choose_keys(keys)
        self._needs_next_action = any(covers(NEXT + ACTION, key) for key in self.keys)
        self._has_own_keys = self.goals is not None or any(key in _N_STEP_KEYS for key in self.keys)
        self._has_video = any(column.decodes_video for column in view.columns.values())
        self.offsets = self._offsets_by_name()

    def _choose_keys(self, names: str | Iterable[KeyLike] | None) -> list[Key]:
        view = self.view
        usual = transition_keys(view)
        always: list[Key] = [("index",)]
        available = [*all_keys(view), *_N_STEP_KEYS, *(NEXT + key for key in view.keys_under(ACTION))]
        available += info_keys(view.keys_under(INFO_INPUTS), self.goals)
        if REWARD in view.columns:
            available.append(_RETURN_TO_GO)
        if self._n_step > 1:
            usual += _N_STEP_KEYS
        if self.goals:
            groups = goal_groups(self.goals)
            usual += [group + key[1:] for group in groups for key in view.keys_under(OBSERVATION)]
            usual += [NEXT + REWARD, *map(index_key, groups)]
        if self.window:
            always.append(("episode",))
            usual.append(("next", "valid"))
        available = list(dict.fromkeys([*usual, *available]))

        covered = {} if names is None and not self._key_offsets else keys_by_name(available)

        def keys_of(name: KeyLike) -> list[Key]:
            # A bare "next" means its usual keys: next.action would change what can be drawn.
            return (
                match_keys([name], usual)
                if dotted(name) == "next"
                else covered.get(name) or match_keys([name], available)
            )

        def named(given: Iterable[KeyLike]) -> list[Key]:
            return [key for name in given for key in keys_of(name)]

        if names is None:
            chosen = usual + named(self._key_offsets)
        else:
            # These are there whenever the sampler gives them, so naming them is no mistake.
            chosen = named(name for name in key_list(names) if dotted(name) not in ("mask", "priority_weight"))
        if self.window and any(covers(NEXT + OBSERVATION, key) for key in chosen):
            always.append(("next", "valid"))
        return list(dict.fromkeys([*chosen, *always]))

    def _offsets_by_name(self) -> list[tuple[Key, Array, list[Key]]]:
        """For each name that has offsets: its mask's key, its offsets, and the keys that it moves."""
        found: list[tuple[Key, Array, list[Key]]] = []
        covered, moved = keys_by_name(self.keys if self._key_offsets else ()), set[Key]()
        for name, offsets in self._key_offsets.items():
            keys = covered.get(name) or match_keys([name], self.keys)
            if self.goals and any(key[0] in ("goal", "goal_index", *OTHER_GOALS) for key in keys):
                raise UsageError(f"A row has one goal, so {dotted(name)} takes no offsets. Leave it out of them.")
            if dotted(name) in ("observation", "next.observation"):
                keys = [*keys, *covered.get(dotted(name).replace("observation", dotted(INFO_INPUTS)), ())]
            if not moved.isdisjoint(keys):
                raise UsageError(f"Offsets names {dotted(name)} twice, once as part of a group. Name each key once.")
            moved.update(keys)
            whole = next(keys[0][:n] for n in range(1, len(keys[0]) + 1) if covers(name, keys[0][:n]))
            found.append((("mask", *whole), np.array(list(offsets)), keys))
        return found

    def idle_settings(self) -> dict[str, str]:
        """The settings that change none of the keys, with the reason."""
        idle = {}
        if self._n_step > 1 and not any(key[:1] == NEXT or key in _N_STEP_KEYS for key in self.keys):
            idle["n_step"] = "keys has nothing under next"
        if self._frame_stack > 1 and not any(source_of(key)[:1] == OBSERVATION for key in self.keys):
            idle["frame_stack"] = "keys has no observation"
        return idle

    def valid_counts(self) -> Array:
        """How many of each episode's first steps may be drawn."""
        view = self.view
        if self.window:
            return view.lengths if self.window.pad else np.maximum(view.lengths - self.window.length + 1, 0)
        if not self._needs_next_action and not any(covers(NEXT + OBSERVATION, key) for key in self.keys):
            return view.lengths
        if self.goals:  # The data's terminations do not count, so none excuses a successor.
            keeps_last_step = view.final_known & (not self._needs_next_action)
            return np.where(keeps_last_step, view.lengths, view.lengths - 1)
        return steps_with_successor(view, needs_next_action=self._needs_next_action)

    def bytes_per_draw(self) -> int:
        repeats = int(self.window.length) if self.window else 1
        repeats = max([repeats, *(len(offsets) for _, offsets, _ in self.offsets)])
        return row_bytes(self.view, map(source_of, self.keys)) * repeats * self._frame_stack

    def readable_view(self, dtype: Any) -> View:
        """The view with the columns that are worked out once for all steps."""
        if _RETURN_TO_GO not in self.keys:
            return self.view
        from rlhub.values.over_dataset import episode_returns_to_go

        column = Column(
            (Leaf(episode_returns_to_go(self.view, self._gamma, dtype)[:, None]),), Layout(self.view.starts)
        )
        return replace(self.view, columns={**self.view.columns, _RETURN_TO_GO: column}, store=None)

    def for_arrays_of(self, xp: Any) -> "Gather":
        """This gather with its constants on a device, so that reading there copies nothing from the host."""
        moved = copy.copy(self)
        moved.discounts = xp.asarray(self.discounts)
        moved.offsets = [(mask, xp.asarray(offsets), keys) for mask, offsets, keys in self.offsets]
        return moved

    def only(self, keys: list[Key]) -> "Gather":
        """A gather that reads some of these keys, and just as this one does."""
        narrowed = copy.copy(self)
        narrowed.keys = keys
        narrowed.offsets = [(mask, at, [key for key in moved if key in keys]) for mask, at, moved in self.offsets]
        return narrowed

    def read(self, drawn: Steps) -> dict[Key, Any]:
        xp = drawn.view.xp
        values: dict[Key, Any] = {}
        if self.window:
            wanted = drawn.step[:, None] + xp.arange(self.window.length)
            if self.window.pad:
                values["mask",] = wanted <= drawn.last_step[:, None]
                wanted = xp.minimum(wanted, drawn.last_step[:, None])
            drawn = drawn.moved_to(wanted)
        places = dict.fromkeys(self.keys, drawn)
        for mask, offsets, keys in self.offsets:
            wanted = drawn.step[:, None] + offsets
            moved = drawn.moved_to(xp.minimum(xp.maximum(wanted, 0), widened(drawn.last_step, wanted)))
            places |= dict.fromkeys(keys, moved)
            values[mask] = moved.step == wanted
            if any(covers(NEXT + OBSERVATION, key) for key in keys):
                values[mask] &= moved.valid
            if any(covers(NEXT + ACTION, key) for key in keys):
                values[mask] &= ~moved.last
        if self._n_step == self._frame_stack == 1 and not (self._has_own_keys or self._has_video):
            return {key: steps.read(key) for key, steps in places.items()} | values
        spans: dict[Steps, Span] = {}
        read = {key: self._read(steps, key, spans) for key, steps in places.items()}
        return (answered(read) if self._has_video else read) | values

    def _read(self, steps: Steps, key: Key, spans: dict[Steps, Span]) -> Any:
        xp = steps.view.xp
        if key in _N_STEP_KEYS or (key[0] == "next" and self._n_step > 1):
            if steps not in spans:
                spans[steps] = span_of(
                    steps,
                    self._n_step,
                    self._gamma,
                    has_rewards=self._has_rewards,
                    needs_next_action=self._needs_next_action,
                )
            span = spans[steps]
            match key:
                case ("steps_to_next_obs",):
                    return xp.array(span.taken[..., None])
                case ("next", "discount"):
                    return xp.where(span.end.terminated, 0.0, self.discounts.take(span.taken))[..., None]
                case ("next", "reward") if span.reward is not None:
                    return span.reward[..., None]
            steps = span.end
        if isinstance(steps, GoalSteps) and key in steps.indices:
            return xp.array(steps.indices[key])
        if isinstance(steps, GoalSteps) and (size := group_size(key)):
            steps, key = steps.goal(key[:size]), source_of(key)
        if isinstance(steps, GoalSteps) and _is_waypoint_info(key):
            steps, key = steps.goal(key[:2] + WAYPOINT), source_of(key)
        if self._frame_stack > 1 and source_of(key)[:1] in SEEN:
            newest = steps.step[..., None] + (key[:1] == NEXT)
            stacked = xp.maximum(newest + xp.arange(1 - self._frame_stack, 1), 0)
            steps, key = steps.moved_to(stacked), source_of(key)
        return steps.ask(key) if self._has_video else steps.read(key)
