"""From a stream of episodes to a finished store in a folder, with the options that apply to every source."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core.episode import ACTION, FINAL_INFO, INFO, TERMINATED, TRUNCATED, Block, Episode, to_block
from rlhub.core.format import Conversion, bad_episodes_of
from rlhub.core.late_flags import seem_late
from rlhub.core.progress import progress_bar
from rlhub.core.spaces import leaf_spaces
from rlhub.core.trees import Key, Leaves, cast_exactly, dotted
from rlhub.core.wording import counted
from rlhub.errors import FormatError
from rlhub.store.auto_resets import AutoResets
from rlhub.store.idle_options import warn_of_idle_options
from rlhub.store.image_encoding import with_frames_prepared
from rlhub.store.linked_columns import resize_linked_images
from rlhub.store.manifest import Manifest, Provenance
from rlhub.store.video_fields import with_videos_settled
from rlhub.store.writer import StoreWriter


def build_store(
    folder: Path,
    episodes: Iterable[Episode | Block],
    conversion: Conversion,
    *,
    label: str,
    provenance: Callable[[bool], Provenance],
    expected_steps: int | None = None,
    autoreset_option: Callable[[str], str] | None = None,
    offers_skipping: bool = False,
    keeps_video: bool = False,
    before_writing: Callable[[StoreWriter, Block], None] | None = None,
) -> Manifest:
    """Write a store into an empty folder.

    `provenance` is called once the episodes are written, with whether the stream was read to its end.
    `autoreset_option` spells that option with a mode, where the user's call has it.
    `offers_skipping` says whether the user's call takes `skip_bad_episodes`, so that an error may suggest it.
    `keeps_video` keeps packets as they are, whatever `images` says.
    """
    whole, endings, bad_episodes = True, _Endings(), bad_episodes_of(conversion)
    auto_resets = AutoResets(conversion, autoreset_option)
    packings: dict[Key, str] = {}
    with (
        closing(StoreWriter(folder, conversion)) as writer,
        progress_bar(f"Converting {label}", conversion.options.get("max_steps", expected_steps), "step") as bar,
    ):
        with bad_episodes.watching(offers_skipping=offers_skipping):
            for item in episodes:
                number = writer.episodes + len(conversion.skipped)
                name = f"{label}, {item.name or f'episode {number}'}"
                with conversion.episode(name, may_skip=isinstance(item, Episode) or len(item.lengths) == 1):
                    block = item if isinstance(item, Block) else to_block(item, conversion.warn)
                    if not len((block := auto_resets.mended(block)).lengths):
                        continue
                    block = _within_limits(block, writer, conversion.options)
                    block = _adjusted(block, conversion, is_first=not writer.episodes, keeps_video=keeps_video)
                    block = with_frames_prepared(block, conversion, packings)
                    if before_writing:
                        before_writing(writer, block)
                    writer.append(block)
                    bad_episodes.saw_sound_one()
                    endings.count(block)
                    auto_resets.watch(block)
                    bar.update(int(block.lengths.sum()))
                if _is_full(writer, conversion.options) or (bad_episodes.is_failing and writer.episodes):
                    whole = False
                    break
        if not writer.episodes:
            reason = f" The first was skipped: {conversion.skipped[0]}" if conversion.skipped else ""
            raise FormatError(f"{label} holds no episodes. Check that it is the right source.{reason}")
        if conversion.skipped and conversion.options.get("skip_bad_episodes"):
            conversion.warn(
                f"Skipped {counted(len(conversion.skipped), 'bad episode')}. The first: {conversion.skipped[0]}"
            )
        if conversion.cuts:
            conversion.warn(
                f"At {counted(conversion.cuts, 'row')} the next observation is not the following row's observation. "
                "Episodes were cut there as truncations, so every transition is exact; source_episode joins the parts."
            )
        # With either fault, the lengths count a row too many.
        if not seem_late(conversion) and auto_resets.warn() != "next_step":
            endings.warn_of_time_limits(writer.episodes, conversion)
        return writer.finish(provenance(whole))


class _Endings:
    """Watches a source with one end flag for terminations that pile up at the greatest length."""

    def __init__(self) -> None:
        self.longest = self.terminated_there = 0

    def count(self, block: Block) -> None:
        if TERMINATED not in block.steps or TRUNCATED in block.steps:
            return
        if (longest := int(block.lengths.max())) > self.longest:
            self.longest, self.terminated_there = longest, 0
        terminated = block.steps[TERMINATED][block.lengths.cumsum() - 1]
        self.terminated_there += int((terminated & (block.lengths == self.longest)).sum())

    def warn_of_time_limits(self, episodes: int, conversion: Conversion) -> None:
        if self.longest >= 10 and self.terminated_there >= max(2, episodes / 20):
            conversion.warn(
                f"{self.terminated_there} of {episodes} episodes are flagged as terminated at exactly {self.longest} "
                "steps, and none is longer. That looks like a time limit, where values should bootstrap. "
                f"If it is, pass time_limit={self.longest}."
            )


def _is_full(writer: StoreWriter, options: dict[str, Any]) -> bool:
    return bool(
        writer.steps >= options.get("max_steps", np.inf) or writer.episodes >= options.get("max_episodes", np.inf)
    )


def _within_limits(block: Block, writer: StoreWriter, options: dict[str, Any]) -> Block:
    episodes = len(block.lengths)
    if "max_episodes" in options:
        episodes = min(episodes, options["max_episodes"] - writer.episodes)
    if "max_steps" in options:
        reached = np.searchsorted(np.cumsum(block.lengths), options["max_steps"] - writer.steps)
        episodes = min(episodes, int(reached) + 1)
    return block if episodes == len(block.lengths) else block.first(episodes)


def _adjusted(block: Block, conversion: Conversion, *, is_first: bool, keeps_video: bool) -> Block:
    if "keys" in conversion.options:
        if is_first:
            conversion.check_keys([*block.observations, *block.steps])
        block = _selected(block, conversion)
    block = with_videos_settled(block, conversion, keeps=keeps_video or conversion.options.get("images") == "video")
    resize_linked_images(block, conversion)
    if is_first:
        warn_of_idle_options(block, conversion)
    steps = block.steps | _discrete_actions(block.steps, conversion)
    if "time_limit" in conversion.options:
        steps |= _time_limit_flags(block, conversion)
    return replace(block, steps=steps)


def _selected(block: Block, conversion: Conversion) -> Block:
    def wanted(leaves: Leaves) -> Leaves:
        return {key: values for key, values in leaves.items() if conversion.wants(key)}

    metadata = {
        key: values for key, values in block.facts.items() if key[:1] != FINAL_INFO or conversion.wants(INFO + key[1:])
    }
    observations, finals, steps = map(wanted, (block.observations, block.finals, block.steps))
    return replace(block, observations=observations, finals=finals, steps=steps, facts=metadata)


def _discrete_actions(steps: Leaves, conversion: Conversion) -> Leaves:
    """Each action that is one discrete number a step, as int64 of shape (T,)."""
    asked = conversion.options.get("discrete")
    declared = leaf_spaces(conversion.about.action_space, ACTION)
    changed = {}
    for key, values in steps.items():
        if key[:1] != ACTION or asked is False:
            continue
        is_scalar = values.shape[1:] in ((), (1,))
        if key in declared:
            looks_discrete = declared[key]["type"] == "Discrete"
        else:
            looks_discrete = values.dtype.kind in "iu" or (key == ACTION and values.dtype.kind == "b")
        if asked or (looks_discrete and is_scalar):
            whole = cast_exactly(values.reshape(-1), np.int64) if is_scalar else None
            if whole is None:
                raise FormatError(
                    f"{dotted(key)} should be discrete, but is not one whole number a step: "
                    f"it is {values.dtype} with rows of shape {values.shape[1:]}"
                    + (". Leave discrete= out" if asked else "")
                )
            changed[key] = whole
    return changed


def _time_limit_flags(block: Block, conversion: Conversion) -> Leaves:
    """The flags, with each ending at exactly the time limit marked as a truncation."""
    limit = conversion.options["time_limit"]
    if block.lengths.max() > limit:
        conversion.warn(
            f"Some episodes are longer than time_limit={limit}. The option cuts no episode whose end the source "
            "marks. It only makes truncations of the endings at exactly that length."
        )
    conversion.note(f"Episodes of exactly {counted(limit, 'step')} were marked as truncated, as time_limit= asked.")
    at_limit = np.zeros(block.lengths.sum(), bool)
    at_limit[np.cumsum(block.lengths) - 1] = block.lengths == limit
    return {
        TERMINATED: block.steps.get(TERMINATED, False) & ~at_limit,
        TRUNCATED: block.steps.get(TRUNCATED, False) | at_limit,
    }
