"""Writing `pixel-lz` entries. At each pixel, the match that saves the most is taken, among a few likely ones."""

import zlib

import numpy as np

from rlhub.core.numba_kernels import copy_bytes, kernel, load_word, subroutine, trailing_zeros
from rlhub.core.trees import Array
from rlhub.store.packing.pixel_lz_layout import (
    AS_BEFORE,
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

# A change to any of these changes the digests of new stores, and so breaks lock files.
_TABLE_BITS = 14
_MIXER = np.uint64(0x2545F4914F6CDD1D)
_LONG_ENOUGH = 64
_LEAST_SAVED, _LEAST_SAVED_IN_KEY = 2, 8
"""Each match takes time to decode. A key frame is a 32nd of the entries, but a third of those that a batch reads."""
_INDEXED_OF_A_MATCH = 16


def pack_group(frames: Array) -> list[bytes]:
    """An entry for each frame. The first is the key frame of them all."""
    geometry = geometry_of(frames.shape[1:])
    size = geometry.pixels * geometry.channels
    window, out = np.zeros(2 * size + SLACK, np.uint8), np.empty(geometry.largest_entry, np.uint8)
    tables = np.zeros((2, 1 << _TABLE_BITS), np.int64)
    entries, key_checksum = [], 1
    for number, frame in enumerate(frames):
        half = min(number, 1)
        place = window[half * size :][:size]
        if geometry.is_planar:
            np.stack(frame, axis=-1, out=place.reshape(*frame.shape[1:], 3))
        else:
            place.reshape(frame.shape)[...] = frame
        body = out[: _encode(window.ctypes.data, half, tables, geometry, out)].tobytes()
        checksum = zlib.adler32(body, key_checksum)
        if not number:
            key_checksum = checksum
        entries.append(body + checksum.to_bytes(CHECKSUM_BYTES, "little"))
    return entries


@subroutine
def _slot(address: int, channels: int) -> int:
    """A hash of the four grey pixels, or about two coloured ones, that begin here."""
    word = np.uint64(load_word(address) << (32 if channels <= 2 else 16))
    return int(np.int64((word * _MIXER) >> np.uint64(64 - _TABLE_BITS)))


@subroutine
def _equal_bytes(here: int, there: int, most: int) -> int:
    count = 0
    while count < most:
        differences = load_word(here + count) ^ load_word(there + count)
        if differences:
            count += trailing_zeros(differences) >> 3
            break
        count += 8
    return min(count, most)


@subroutine
def _best_match(here: int, at: int, stop: int, distances: tuple[int, ...], geometry: Geometry) -> tuple[int, int, int]:
    """The length, the distance and the kind of the best match for pixel `at`. Its length is 0 if none saves enough.

    The first of `distances` is that of the match before.
    """
    channels = geometry.channels
    best = (0, 0, IN_KEY)
    most_saved = (_LEAST_SAVED_IN_KEY if at < geometry.pixels and channels > 1 else _LEAST_SAVED) - 1
    for distance in (geometry.pixels, *distances):
        if not 0 < distance <= at:
            continue
        equal = _equal_bytes(here, here - distance * channels, (stop - at) * channels)
        if equal < channels or equal <= most_saved:
            continue
        if distance == geometry.pixels:
            kind, cost = IN_KEY, 1
        elif distance == distances[0]:
            kind, cost = AS_BEFORE, 1
        elif distance <= 256:
            kind, cost = NEAR, 2
        else:
            kind, cost = FAR, 1 + geometry.far_bytes
        length = equal // channels
        if length * channels - cost > most_saved:
            best, most_saved = (length, distance, kind), length * channels - cost
            if length >= _LONG_ENOUGH:
                break
    return best


@subroutine
def _put_varint(out: Array, size: int, number: int) -> int:
    while number >= 128:
        out[size] = number & 127 | 128
        size, number = size + 1, number >> 7
    out[size] = number
    return size + 1


@subroutine
def _put_head(out: Array, size: int, literals: int, length: int, distance: int, kind: int, far_bytes: int) -> int:
    """Write all of a sequence but its literal pixels."""
    out[size] = kind | min(literals, MOST_LITERALS) << LITERALS_SHIFT | min(length, MOST_MATCHED) << MATCH_SHIFT
    size += 1
    if literals >= MOST_LITERALS:
        size = _put_varint(out, size, literals - MOST_LITERALS)
    if length >= MOST_MATCHED:
        size = _put_varint(out, size, length - MOST_MATCHED)
    for byte in range(far_bytes if kind == FAR else 1 if kind == NEAR else 0):
        out[size] = distance - 1 >> 8 * byte & 255
        size += 1
    return size


@kernel
def _encode(window: int, half: int, tables: Array, geometry: Geometry, out: Array) -> int:
    """Write the sequences of one half of the window, and return their size.

    `tables` has, for each half, the pixel at which each hash was last seen.
    """
    channels = geometry.channels
    at = unwritten = half * geometry.pixels
    stop, size, previous = at + geometry.pixels, 0, 1
    while unwritten < stop:
        length, distance, kind = 0, 0, IN_KEY
        while at < stop:
            here = window + at * channels
            slot = _slot(here, channels)
            likely = (previous, 1, geometry.columns, at - tables[1, slot], at - tables[0, slot])
            length, distance, kind = _best_match(here, at, stop, likely, geometry)
            tables[half, slot] = at
            if length:
                break
            at += 1
        while length and at > max(unwritten, distance):  # The match may begin earlier than it was found.
            here = window + (at - 1) * channels
            if _equal_bytes(here, here - distance * channels, channels) < channels:
                break
            at, length = at - 1, length + 1

        size = _put_head(out, size, at - unwritten, length, distance, kind, geometry.far_bytes)
        copy_bytes(out.ctypes.data + size, window + unwritten * channels, (at - unwritten) * channels)
        size += (at - unwritten) * channels
        if kind >= NEAR:
            previous = distance
        # All of a key frame is indexed, since it serves many frames.
        for pixel in range(max(at, at + length - _INDEXED_OF_A_MATCH) if half else at, at + length):
            tables[half, _slot(window + pixel * channels, channels)] = pixel
        at = unwritten = at + length
    return size
