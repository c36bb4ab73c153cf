"""How frames are stored: resized for `image_size=`, and compressed for `images="compressed"`.

The encoding `image` keeps the source's JPEG or PNG file, and `packing` has the two for raw frames.
"""

from dataclasses import replace

import numpy as np

from rlhub.core.episode import Block, apart_from_finals
from rlhub.core.format import Conversion
from rlhub.core.images import EncodedImage, decode_images, is_image, resized
from rlhub.core.trees import Array, Key, dotted, starts_of
from rlhub.errors import FormatError
from rlhub.store import packing
from rlhub.store.manifest import ArrayLayout

COMPRESSED_V1 = "compressed-v1"
"""The setting of `images` that gives the stores of format version 1, and so their digests."""


class Packed(bytes):
    """One compressed frame on its way to the writer."""

    encoding: str
    decoded: ArrayLayout
    rows_after_key: int = 0


def _packed(data: bytes, encoding: str, decoded: ArrayLayout, rows_after_key: int = 0) -> Packed:
    entry = Packed(data)
    entry.encoding, entry.decoded, entry.rows_after_key = encoding, decoded, rows_after_key
    return entry


def _layout(frames: Array) -> ArrayLayout:
    return {"dtype": frames.dtype.name, "shape": list(frames.shape[1:])}


def _pack_files(files: Array, decoded: Array) -> Array:
    layout = _layout(decoded)
    return np.fromiter((_packed(data, "image", layout) for data in files), object, len(files))


def _pack_frames(frames: Array, lengths: Array, encoding: str) -> Array:
    """Compress the raw frames of episodes that have this many rows each."""
    behind = (np.arange(len(frames)) - np.repeat(starts_of(lengths), lengths)) % packing.KEY_FRAME_EVERY
    layout, entries = (
        _layout(frames),
        zip(packing.pack_frames(encoding, frames, behind == 0), behind.tolist(), strict=True),
    )
    return np.fromiter((_packed(data, encoding, layout, rows) for data, rows in entries), object, len(frames))


def packed_size(frames: Array) -> int:
    """What an episode's frames take when they are packed."""
    return sum(map(len, _pack_frames(frames, np.array([len(frames)]), packing.encoding_for(frames))))


def is_encoded(values: Array) -> bool:
    return values.dtype.hasobject and values.ndim == 1 and isinstance(values[0], EncodedImage)


def _decoded(files: Array, key: Key) -> Array:
    try:
        return decode_images(files)
    except FormatError as error:
        raise type(error)(f"{dotted(key)}: {error}") from error


def with_frames_prepared(block: Block, conversion: Conversion, packings: dict[Key, str]) -> Block:
    """The block with its frames decoded, resized or compressed, as the options ask.

    `packings` keeps the encoding that each field's first episode chose, from one block to the next.
    """
    prepared = {}
    changes_frames = "image_size" in conversion.options or "images" in conversion.options
    for key, values in block.observations.items():
        if is_encoded(values) or (changes_frames and is_image(values.dtype, values.shape[1:])):
            prepared[key] = _prepared(block.observation_rows(key), key, block.lengths + 1, conversion, packings)
    if not prepared and not any(map(is_encoded, block.steps.values())):
        return block
    observations, finals = apart_from_finals(prepared, block.lengths)
    steps = {key: _decoded(values, key) if is_encoded(values) else values for key, values in block.steps.items()}
    return replace(block, observations=block.observations | observations, finals=block.finals | finals, steps=steps)


def note_resizing(key: Key, conversion: Conversion) -> None:
    height, width = conversion.options["image_size"]
    conversion.note(f"{dotted(key)} was resized to {height} x {width} by bilinear resampling.")


def _prepared(values: Array, key: Key, lengths: Array, conversion: Conversion, packings: dict[Key, str]) -> Array:
    """A field's rows as the store has them, final observations included."""
    files = values if is_encoded(values) else None
    # Files that are kept are decoded too, so that a broken one is found now and not while sampling.
    frames = values if files is None else _decoded(files, key)
    if is_image(frames.dtype, frames.shape[1:]) and (size := conversion.options.get("image_size")):
        smaller = resized(frames, (size[0], size[1]))
        if smaller is not frames:
            note_resizing(key, conversion)
            frames, files = smaller, None
    if files is not None:
        conversion.source_frames.add_images(key, files)
    if "images" not in conversion.options:
        return frames
    if conversion.options["images"] == "video":
        kept = "as the source's image files" if files is not None else "compressed without loss"
        conversion.warn(f'{dotted(key)} is no AV1, H.264 or HEVC video, so images="video" keeps it {kept}.')
    if files is not None:
        return _pack_files(files, frames)
    if key not in packings:
        is_v1 = conversion.options["images"] == COMPRESSED_V1
        packings[key] = packing.XOR_ZSTD if is_v1 else packing.encoding_for(frames[: lengths[0]])
    return _pack_frames(frames, lengths, packings[key])
