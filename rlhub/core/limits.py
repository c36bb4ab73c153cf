"""What an untrusted file may ask for. Each limit lies above what real datasets need; docs/safety.md has the table."""

import os

from rlhub.errors import LimitError

MAX_DEPTH = 32
MAX_FIELDS = 10_000

PIECE = (256 << 20, 200)
"""What is unpacked into memory at once: up to this many bytes, or else this many times its size in the file."""
ARRAY = (1 << 30, 2_000)
"""The same for an array that is read in parts. Deflate reaches 1,032 times, so more was never written."""


VIDEO = (1 << 30, 100_000)
"""The same for an episode's frames. A still scene costs a few bytes a frame."""


def is_too_large(unpacked: int, stored: int, limit: tuple[int, int]) -> bool:
    free_bytes, ratio = limit
    return unpacked > max(free_bytes, ratio * stored) and os.environ.get("RLHUB_TRUST_SIZES") != "1"


def check_expansion(what: str, unpacked: int, stored: int, limit: tuple[int, int] = PIECE) -> None:
    if is_too_large(unpacked, stored, limit):
        _, ratio = limit
        raise LimitError(
            f"{what} would unpack from {stored:,} bytes to {unpacked:,} or more, which is over {ratio:,} times as much "
            "and could fill the memory or the disk. If you trust the file, set RLHUB_TRUST_SIZES=1."
        )


def check_nesting(what: str, depth: int, fields: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise LimitError(f"{what[:80]} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if fields > MAX_FIELDS:
        raise LimitError(f"{what[:80]} has more than {MAX_FIELDS:,} fields and groups. Join them into arrays.")
