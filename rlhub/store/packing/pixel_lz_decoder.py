"""Reading `pixel-lz` entries, with no Python for a frame. Every number in one is checked before it moves an address."""

from typing import Any

import numpy as np

from rlhub.core.numba_kernels import copy_bytes, kernel, load_word, move_bytes, subroutine
from rlhub.core.trees import Array
from rlhub.store.packing import Entries
from rlhub.store.packing.pixel_lz_layout import (
    CHECKSUM_BYTES,
    FAR,
    IN_KEY,
    LITERALS_SHIFT,
    MATCH_SHIFT,
    MOST_LITERALS,
    MOST_MATCHED,
    NEAR,
    SLACK,
    Geometry,
    geometry_of,
)

_STRIDE = 32
_ADLER_MODULUS, _ADLER_BLOCK = 65521, 4096
_CORRUPT = -1
_ONE, _TWO = np.uint64(1), np.uint64(2)


def unpack(entries: Entries, keys: Array, owns: Array, places: Array, out: Array) -> int:
    geometry, flat = geometry_of(out.shape[1:]), out.reshape(len(out), -1)
    window, entry = np.empty(2 * flat.shape[1] + SLACK, np.uint8), np.empty(geometry.largest_entry + SLACK, np.uint8)
    return _unpack(entries, keys, owns, places, geometry, window, entry, flat)


@subroutine
def _adler32(values: Array, start: int) -> int:
    """As `zlib.adler32`. A block's sums fit 32 bits, so the compiler can take many bytes at once."""
    low, high = start & 0xFFFF, start >> 16
    for first in range(0, len(values), _ADLER_BLOCK):
        block = values[first : first + _ADLER_BLOCK]
        plain = weighted = np.uint32(0)
        for index in range(len(block)):
            plain = np.uint32(plain + block[index])
            weighted = np.uint32(weighted + np.uint32(len(block) - index) * block[index])
        high = (high + low * len(block) + int(weighted)) % _ADLER_MODULUS
        low = (low + int(plain)) % _ADLER_MODULUS
    return high << 16 | low


@subroutine
def _varint(source: int) -> tuple[int, int]:
    """A number of at most five bytes, and the address after it."""
    word, number = load_word(source), 0
    for index in range(5):
        number |= (word >> 8 * index & 127) << 7 * index
        if not word >> 8 * index & 128:
            break
    return number, source + index + 1


@subroutine
def _copy(to: int, source: int, size: int) -> None:
    """Copy forwards in whole strides, from a source that is at least a stride away."""
    move_bytes(to, source, _STRIDE)
    done = _STRIDE
    while done < size:
        move_bytes(to + done, source + done, _STRIDE)
        done += _STRIDE


@subroutine
def _decode(source: int, end: int, window: int, half: int, geometry: Geometry) -> bool:
    """Play the sequences between two addresses into one half of the window. False unless they fill it exactly."""
    channels = geometry.channels
    size, far_mask = geometry.pixels * channels, (1 << 8 * geometry.far_bytes) - 1
    to, stop, previous = window + half * size, window + (half + 1) * size, channels
    while to < stop:
        head, source = load_word(source) & 255, source + 1
        kind, literals, length = head & 3, head >> LITERALS_SHIFT & MOST_LITERALS, head >> MATCH_SHIFT
        if literals == MOST_LITERALS:
            more, source = _varint(source)
            literals += more
        if length == MOST_MATCHED:
            more, source = _varint(source)
            length += more
        stated = ((load_word(source) & (far_mask if kind == FAR else 255)) + 1) * channels
        source += geometry.far_bytes if kind == FAR else kind == NEAR
        previous = stated if kind >= NEAR else previous
        distance = size if kind == IN_KEY else previous
        literals, length = literals * channels, length * channels
        if literals > end - source or literals + length > stop - to:
            return False

        _copy(to, source, literals)
        to, source = to + literals, source + literals
        if not length:
            break
        if distance > to - window:
            return False
        after = to + length
        while distance < _STRIDE and to < after:  # A pattern that repeats is doubled until it fills a stride.
            move_bytes(to, to - distance, _STRIDE)
            to, distance = to + distance, 2 * distance
        if to < after:
            _copy(to, to - distance, after - to)
        to = after
    return to == stop and source == end


@subroutine
def _play(stored: Array, seed: int, entry: Array, window: Array, half: int, geometry: Geometry) -> int:
    """Check an entry and decode it. Returns its checksum, which goes on from `seed`."""
    size = len(stored) - CHECKSUM_BYTES
    if not 0 < size <= geometry.largest_entry:
        return _CORRUPT
    source: Any = np.int64(entry.ctypes.data)
    pixels: Any = np.int64(window.ctypes.data)
    copy_bytes(source, stored.ctypes.data, len(stored))  # The blob has no slack after its end.
    checksum = _adler32(entry[:size], seed)
    if checksum != load_word(source + size) & 0xFFFFFFFF:
        return _CORRUPT
    return checksum if _decode(source, source + size, pixels, half, geometry) else _CORRUPT


@subroutine
def _to_planes(pixels: Array, out: Array) -> None:
    count = len(out) // 3
    red, green, blue = out[:count], out[count : 2 * count], out[2 * count :]
    for pixel in range(count):
        # Unsigned, so that Numba adds no test for a negative index, and the compiler can take many pixels at once.
        first = np.uint64(3 * pixel)
        red[pixel], green[pixel], blue[pixel] = pixels[first], pixels[first + _ONE], pixels[first + _TWO]


@kernel
def _unpack(
    entries: Entries,
    keys: Array,
    owns: Array,
    places: Array,
    geometry: Geometry,
    window: Array,
    entry: Array,
    out: Array,
) -> int:
    """What is already in the window is not decoded again."""
    size, key_checksum = out.shape[1], 1
    in_window = np.full(2, -1)
    for number, place in enumerate(places):
        halves = 1 if keys[number] == owns[number] else 2
        for half in range(halves):
            wanted = owns[number] if half else keys[number]
            if in_window[half] == wanted:
                continue
            stored = entries.data[entries.starts[wanted] : entries.stops[wanted]]
            checksum = _play(stored, key_checksum if half else 1, entry, window, half, geometry)
            if checksum == _CORRUPT:
                return number
            in_window[half] = wanted
            if not half:
                key_checksum, in_window[1] = checksum, -1
        pixels = window[(halves - 1) * size :]
        if geometry.is_planar:
            _to_planes(pixels, out[place])
        else:
            copy_bytes(out[place].ctypes.data, pixels.ctypes.data, size)
    return len(places)
