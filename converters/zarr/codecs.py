"""The codecs that rlhub runs on a zarr chunk. None runs code, and each keeps to the limit on expansion.

They are not left to the zarr library, which unpacks a chunk to whatever size its bytes ask for, and knows the image
codecs only once they are registered for the whole process. No check of the metadata can bound that size.
"""

import bz2
import gzip
import importlib
import io
import lzma
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rlhub.core.limits import check_expansion
from rlhub.core.trees import Array
from rlhub.errors import FormatError, MissingExtraError, import_extra

from .._common.decompress import inflated, read_whole

TEXT = "vlen-utf8"

Decoder = Callable[[Any, str, int], Any]
"""Takes a chunk as the codec before it left it, what errors call it, and its size in the file."""


def _number(data: Any, start: int) -> int:
    return int.from_bytes(bytes(data[start : start + 4]), "little")


def _blosc_size(data: Any, _codec: Any) -> int:
    # Blosc trusts the length in its header, and would read past the end of a cut chunk.
    if _number(data, 12) != len(data):
        raise ValueError("it is not as long as its header says")
    return _number(data, 4)


def _open_zstd(file: io.BytesIO, _codec: Any) -> Any:
    import zstandard

    return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)


# Some codecs tell the size of their result beforehand. The others are read as streams, and stopped.
_SIZES: dict[str, Callable[[Any, Any], int]] = {
    "blosc": _blosc_size,
    "crc32c": lambda data, _: len(data),
    "delta": lambda data, codec: len(data) * codec.dtype.itemsize // codec.astype.itemsize,
    "lz4": lambda data, _: _number(data, 0),
    "shuffle": lambda data, _: len(data),
}
_STREAMS: dict[str, Callable[[io.BytesIO, Any], Any]] = {
    "bz2": lambda file, _: bz2.BZ2File(file),
    "gzip": lambda file, _: gzip.GzipFile(fileobj=file),
    "lzma": lambda file, codec: lzma.LZMAFile(file, format=codec.format, filters=codec.filters),  # noqa: SIM115
    "zstd": _open_zstd,
}


def _sized(codec: Any, data: Any, what: str, stored: int) -> Any:
    check_expansion(what, _SIZES[codec.codec_id](np.frombuffer(data, np.uint8), codec), stored)
    return codec.decode(data)


def _streamed(codec: Any, data: Any, what: str, stored: int) -> bytes:
    return read_whole(_STREAMS[codec.codec_id](io.BytesIO(data), codec), what, stored)


def _jpeg_2000(data: bytes, what: str, stored: int) -> Array:
    pillow = import_extra("PIL.Image", extra="images", purpose="Decoding JPEG 2000")
    with pillow.open(io.BytesIO(data), formats=("JPEG2000",)) as image:
        check_expansion(what, image.width * image.height * len(image.getbands()), stored)
        return np.asarray(image)


def _jpeg_xl(chunk_bytes: int) -> Decoder:
    try:
        decode = importlib.import_module("imagecodecs").jpegxl_decode
    except ImportError as error:
        raise MissingExtraError(
            f"Decoding JPEG XL frames needs imagecodecs, which failed to import ({error}). "
            "Install it with `pip install imagecodecs`, or leave the cameras out with keys=."
        ) from error
    # Given a buffer, it refuses a larger image on reading its header.
    return lambda data, _what, _stored: decode(data, out=bytearray(chunk_bytes))


def _checked_text(data: Any, what: str, stored: int) -> Any:
    """The bytes as they are. zarr makes texts of them, and first allocates as many as they declare."""
    check_expansion(what, 8 * _number(np.frombuffer(data, np.uint8), 0), stored)
    return data


def _decoder(config: dict[str, Any], chunk_bytes: int) -> Decoder:
    import numcodecs

    match config["id"]:
        case "imagecodecs_jpeg2k":
            return _jpeg_2000
        case "imagecodecs_jpegxl":
            return _jpeg_xl(chunk_bytes)
        case "vlen-utf8":
            return _checked_text
        case "zlib":
            return lambda data, what, stored: inflated([data], what, stored)[0]
        case "blosc":  # Its settings are in each chunk, and format 3 spells them in its own way.
            return partial(_sized, numcodecs.Blosc())
        case name if name in _SIZES or name in _STREAMS:
            return partial(_sized if name in _SIZES else _streamed, numcodecs.get_codec(config))
    known = ", ".join(sorted([*_SIZES, *_STREAMS, TEXT, "zlib"]))
    raise FormatError(
        f"it uses the codec {config['id']}, and rlhub runs only {known}, JPEG 2000 and JPEG XL. "
        "Write it again with one of those, or leave it out with keys="
    )


def decoder_for(configs: list[dict[str, Any]], chunk: tuple[int, ...], dtype: np.dtype[Any]) -> Decoder:
    """One decoder for an array's codecs, given in the order in which they were applied. It returns plain bytes."""
    chunk_bytes = math.prod(chunk) * dtype.itemsize
    decoders = [_decoder(config, chunk_bytes) for config in reversed(configs)]
    if dtype.hasobject != (_checked_text in decoders):
        raise FormatError(f"its dtype, {dtype}, does not fit its codecs. Text, and only text, needs {TEXT}")

    def decode(data: Any, what: str, stored: int) -> Array:
        for decoder in decoders:
            data = decoder(data, what, stored)
        plain = np.frombuffer(data, np.uint8)
        if not dtype.hasobject and len(plain) != chunk_bytes:
            raise ValueError(f"its size in bytes is {len(plain):,}, and should be {chunk_bytes:,}")
        return plain

    return decode
