"""The disk under a store: its free space, its errors, and flushing it."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlhub.core.wording import format_bytes
from rlhub.errors import DiskSpaceError, StoreError


def check_free_space(folder: Path, needed: int, purpose: str) -> None:
    if not needed or os.environ.get("RLHUB_SKIP_SPACE_CHECK") == "1":
        return
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if needed > free:
        raise DiskSpaceError(
            f"{purpose} needs about {format_bytes(needed)} ({needed:,} bytes), and {folder} has "
            f"{format_bytes(free)} ({free:,} bytes) free. Free some space, set RLHUB_HOME to a larger disk, "
            "or take a part with max_steps."
        )


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Explain the disk errors that a user can mend."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskSpaceError(
                f"The disk that holds {folder} has no room ({error.strerror}). Nothing was published. "
                "Free some space, or use a folder on a larger disk (RLHUB_HOME, for the cache)."
            ) from error
        raise StoreError(
            f"Cannot build in {folder}: {error}. Check the path and its permissions (RLHUB_HOME moves the cache)."
        ) from error


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows, and some network file systems, cannot flush a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
