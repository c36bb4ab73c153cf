"""What `image_size=` and `images=` do to a block's observations on their way to the writer."""

from dataclasses import replace

import numpy as np

from rlhub.core.episode import Block, apart_from_finals
from rlhub.core.format import Conversion
from rlhub.core.images import EncodedImage, decode_images, is_image, resized
from rlhub.core.trees import Array, Key, dotted, starts_of
from rlhub.errors import FormatError
from rlhub.store.packing import pack_files, pack_frames


def _is_encoded(values: Array) -> bool:
    return values.dtype.hasobject and values.ndim == 1 and isinstance(values[0], EncodedImage)


def _decoded(files: Array, key: Key) -> Array:
    try:
        return decode_images(files)
    except FormatError as error:
        raise type(error)(f"{dotted(key)}: {error}") from error


def with_frames_prepared(block: Block, conversion: Conversion) -> Block:
    prepared = {}
    changes_frames = "image_size" in conversion.options or "images" in conversion.options
    for key, values in block.observations.items():
        if _is_encoded(values) or (changes_frames and is_image(values.dtype, values.shape[1:])):
            prepared[key] = _prepared(block.observation_rows(key), key, block.lengths + 1, conversion)
    if not prepared and not any(map(_is_encoded, block.steps.values())):
        return block
    observations, finals = apart_from_finals(prepared, block.lengths)
    steps = {key: _decoded(values, key) if _is_encoded(values) else values for key, values in block.steps.items()}
    return replace(block, observations=block.observations | observations, finals=block.finals | finals, steps=steps)


def _prepared(values: Array, key: Key, lengths: Array, conversion: Conversion) -> Array:
    """A field's rows as the store has them, final observations included."""
    files = values if _is_encoded(values) else None
    # Files that are kept are decoded too, so that a broken one is found now and not while sampling.
    frames = values if files is None else _decoded(files, key)
    if is_image(frames.dtype, frames.shape[1:]) and (size := conversion.options.get("image_size")):
        smaller = resized(frames, (size[0], size[1]))
        if smaller is not frames:
            conversion.note(f"{dotted(key)} was resized to {size[0]} x {size[1]} by bilinear resampling.")
            frames, files = smaller, None
    if "images" not in conversion.options:
        return frames
    if files is not None:
        return pack_files(files, frames)
    return pack_frames(frames, np.arange(len(frames)) - np.repeat(starts_of(lengths), lengths))
