"""Fields of video on their way to the writer: kept as packets for `images="video"`, and else decoded."""

from dataclasses import replace

import numpy as np

from rlhub.core.episode import Block, apart_from_finals
from rlhub.core.format import Conversion
from rlhub.core.images import is_image
from rlhub.core.trees import Array, Key, Leaves, dotted
from rlhub.core.video.decoding import decoded_field
from rlhub.core.video.packets import Track, by_track, is_video, video_field
from rlhub.errors import FormatError
from rlhub.store.image_encoding import note_resizing


def with_videos_settled(block: Block, conversion: Conversion, *, keeps: bool) -> Block:
    """The block with no packets but those that the store keeps. Only observations are kept so."""
    fields = {key: block.observation_rows(key) for key, values in block.observations.items() if is_video(values)}
    if not fields and not any(map(is_video, (*block.steps.values(), *block.facts.values()))):
        return block
    for key, field in fields.items():
        for track, packets in by_track(field):
            conversion.source_frames.add_packets(key, track.sizes(packets))
    fields = {key: _kept(rows, key, conversion) if keeps else _decoded(rows, key) for key, rows in fields.items()}
    observations, finals = apart_from_finals(fields, block.lengths)
    return replace(
        block,
        observations=block.observations | observations,
        finals=block.finals | finals,
        steps=_all_decoded(block.steps),
        facts=_all_decoded(block.facts),
    )


def _all_decoded(leaves: Leaves) -> Leaves:
    return {key: _decoded(values, key) if is_video(values) else values for key, values in leaves.items()}


def _decoded(field: Array, key: Key) -> Array:
    try:
        return decoded_field(field)
    except FormatError as error:
        raise type(error)(f"{dotted(key)}: {error}") from error


def _kept(field: Array, key: Key, conversion: Conversion) -> Array:
    """The field, with its tracks set to resize where `image_size` asks."""
    runs = list(by_track(field))
    if size := conversion.options.get("image_size"):
        changed = [track for track, _ in runs if _would_change(track, size)]
        if any(track.size for track in changed):  # A store records one resizing, and this would be the second.
            return _decoded(field, key)
        if changed:
            note_resizing(key, conversion)
            runs = [(replace(t, size=tuple(size)) if t in changed else t, packets) for t, packets in runs]
            field = np.concatenate([video_field(track, packets) for track, packets in runs])
    if len({track.layout for track, _ in runs}) > 1:
        raise FormatError(f"{dotted(key)} has frames of different sizes")
    return field


def _would_change(track: Track, size: list[int]) -> bool:
    dtype, shape = track.layout
    return is_image(dtype, shape) and list(shape[:2]) != size
