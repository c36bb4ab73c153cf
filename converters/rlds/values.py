"""A declared feature's values, from the flat lists that TensorFlow Datasets writes into an Example."""

import io
import math
import zlib

import numpy as np

from rlhub.core.images import decode_images, encoded_images
from rlhub.core.trees import Array, cast_exactly
from rlhub.core.wording import counted
from rlhub.errors import DamagedFileError, FormatError, import_extra

from .._common.decompress import inflated
from .._common.tf_example import Example
from .features import Feature

Shape = tuple[int, ...]

_DTYPES = {"string", "bool", "float16", "float32", "float64", "complex64", "complex128"}
_DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


class UnstorableError(FormatError):
    """A feature that is sound, but is no array of one shape and a known kind."""


def read_values(example: Example, feature: Feature, rows: int, *, may_stay_encoded: bool = False) -> Array | None:
    """An axis for each sequence, then the feature's own shape. None for an optional one that is absent.

    With `may_stay_encoded`, plain colour images are left for the writer to decode or to keep.
    """
    if feature.kind not in ("tensor", "image"):
        raise UnstorableError(f"{feature.key} is of the kind {feature.kind}, which rlhub does not read")
    if feature.dtype not in _DTYPES or feature.encoding not in ("none", "bytes", "zlib"):
        raise UnstorableError(
            f"{feature.key} is {feature.dtype} encoded as {feature.encoding}, which rlhub does not read"
        )
    try:
        return _read(example, feature, rows, may_stay_encoded)
    except KeyError as error:
        if feature.is_optional:
            return None
        raise FormatError(f"features.json declares {feature.key}, but the record lacks {error}") from error
    except FormatError as error:
        raise type(error)(f"{feature.key}: {error}") from error


def _read(example: Example, feature: Feature, rows: int, may_stay_encoded: bool) -> Array:
    key, shape = feature.key, feature.shape
    if feature.kind == "tensor" and shape.count(-1) > 1:
        shapes = _stored(example, f"{key}/shape", feature, rows)[0]
        key, shape = f"{key}/value", _uniform(_shaped(shapes, (-1, len(shape))), empty=(0,) * len(shape))
    flat, outer = _stored(example, key, feature, rows)
    if feature.kind == "image":
        files = _shaped(_byte_strings(flat), outer)
        if may_stay_encoded and files.ndim == 1 and _is_plain(files[0], feature):
            return encoded_images(files)
        frames = _frames(files.reshape(-1), feature)
        return frames.reshape(files.shape + frames.shape[1:])
    if feature.encoding != "none":
        parts = _shaped(_byte_strings(flat), outer)
        return _shaped(_unpacked(parts.reshape(-1), feature, shape), parts.shape + shape)
    return _shaped(_text(flat) if feature.dtype == "string" else _numbers(flat, feature.dtype), outer + shape)


def _stored(example: Example, key: str, feature: Feature, rows: int) -> tuple[Array, Shape]:
    """The list under a key, and the sizes of the sequences that it fills."""
    outermost = rows if feature.is_per_step else -1
    if feature.depth < 2:
        return example[key], (outermost,)[: feature.depth]
    lengths = [example[f"{key}/ragged_row_lengths_{level}"] for level in range(feature.depth - 1)]
    inner = (size for level in lengths for size in _uniform(level[:, None], empty=(0,)))
    return example[f"{key}/ragged_flat_values"], (len(_shaped(lengths[0], (outermost,))), *inner)


def _uniform(shapes: Array, *, empty: Shape) -> Shape:
    """The one shape that all rows of `shapes` give."""
    if (shapes != shapes[:1]).any():
        raise UnstorableError("its values differ in size")
    return tuple(map(int, shapes[0])) if len(shapes) else empty


def _shaped(flat: Array, shape: Shape) -> Array:
    if shape.count(-1) > 1:
        raise UnstorableError("its shape is not recorded")
    try:
        return flat.reshape(shape)
    except ValueError as error:
        raise FormatError(f"its {flat.size} values do not fill the shape {shape}") from error


def _byte_strings(flat: Array) -> Array:
    if flat.size and not flat.dtype.hasobject:
        raise FormatError("it holds numbers, where features.json declares strings or encoded values")
    return flat


def _text(flat: Array) -> Array:
    """Strings as text, or as they are if they are not UTF-8."""
    try:
        return np.fromiter(map(bytes.decode, _byte_strings(flat)), object, len(flat))
    except UnicodeDecodeError:
        return flat


def _numbers(flat: Array, dtype: str) -> Array:
    if dtype == "uint64" and flat.dtype == np.int64:
        return flat.view(np.uint64)
    if (values := cast_exactly(flat, np.dtype(dtype))) is None:
        raise FormatError(f"its values are not {dtype}, as features.json declares")
    return values


def _unpacked(parts: Array, feature: Feature, shape: Shape) -> Array:
    """The numbers in strings that each hold one value's raw bytes."""
    raw = parts.tolist()
    try:
        raw = inflated(raw, "its values", sum(map(len, raw))) if feature.encoding == "zlib" else raw
    except zlib.error as error:
        raise DamagedFileError(f"a value does not decompress ({error})") from error
    dtype, sizes = np.dtype(feature.dtype).newbyteorder("<"), set(map(len, raw))
    unit = dtype.itemsize * abs(math.prod(shape))
    for size in sizes:
        if size % unit if -1 in shape and unit else size != unit:
            raise FormatError(f"a value has {counted(size, 'byte')}, which is not {feature.dtype} of shape {shape}")
    if len(sizes) > 1:
        raise UnstorableError("its values differ in size")
    return np.frombuffer(b"".join(raw), dtype)


def _fits(shape: Shape, declared: Shape) -> bool:
    return len(shape) == len(declared) and all(want in (-1, size) for size, want in zip(shape, declared, strict=True))


def _is_plain(file: bytes, feature: Feature) -> bool:
    """Whether an image's header shows 8-bit colour in the declared shape."""
    pillow = import_extra("PIL.Image", extra="images", purpose="Decoding images")
    try:
        with pillow.open(io.BytesIO(file), formats=("JPEG", "PNG")) as image:
            shape = (image.height, image.width, len(image.mode))
            return feature.dtype == "uint8" and image.mode in ("RGB", "RGBA") and _fits(shape, feature.shape)
    except (OSError, ValueError, pillow.DecompressionBombError):
        return False  # Decoding it gives the error.


def _frames(files: Array, feature: Feature) -> Array:
    """(N, H, W, C) in the declared dtype and channels."""
    if not len(files):
        raise UnstorableError("it has no frames")
    channels = feature.shape[-1]
    if feature.dtype == "uint16" and channels != 1:
        raise UnstorableError("Pillow would round these 16-bit colour images to 8 bits")
    frames = decode_images(files)
    frames = frames.reshape(*frames.shape[:3], -1)
    if feature.dtype == "float32" and frames.shape[3] == 4:
        frames = frames.view("<f4")  # The four bytes of an RGBA pixel are one number.
    elif feature.dtype == "uint16" and frames.dtype == np.int32:
        frames = frames.astype(np.uint16)  # As Pillow before 10.3 opens them.
    elif channels == 3 and frames.shape[3] in (1, 4):
        frames = frames[..., :3] if frames.shape[3] == 4 else frames.repeat(3, axis=3)
    if frames.dtype != feature.dtype or not _fits(frames.shape[1:], feature.shape):
        declared = f"{feature.dtype} {feature.shape}"
        raise FormatError(f"its images are {frames.dtype} {frames.shape[1:]}, but features.json declares {declared}")
    return frames
