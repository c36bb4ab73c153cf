"""rlhub's own folders, where they cannot be opened as they lie: a store on a server, or an unfinished recording."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from rlhub.core.episode import Block
from rlhub.core.format import Conversion, Format
from rlhub.core.source import Source
from rlhub.errors import DamagedFileError, FormatError, StoreError
from rlhub.store.disk import link_or_copy
from rlhub.store.manifest import JOURNAL, MANIFEST, how_to_mend, read_manifest


def _detect(source: Source) -> bool:
    return source.has(MANIFEST) or source.has(JOURNAL)


def _place(source: Source, name: str, folder: Path) -> None:
    fetched, target = source.path(name), folder / name
    target.parent.mkdir(parents=True, exist_ok=True)
    link_or_copy(fetched, target)


def _read(source: Source, conversion: Conversion) -> Iterator[Block]:
    from rlhub.dataset.saving import blocks_of
    from rlhub.dataset.view import whole_store
    from rlhub.recording.folder import recorded_blocks
    from rlhub.store.reader import verify_store

    # Downloads lie under other names, and a store opens only under its own.
    with tempfile.TemporaryDirectory(dir=conversion.scratch, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        try:
            if source.has(MANIFEST):
                _place(source, MANIFEST, folder)
                for file in read_manifest(folder)["files"]:
                    _place(source, file, folder)
                view = whole_store(verify_store(folder))
            if source.has(JOURNAL):
                _place(source, JOURNAL, folder)
                conversion.note("The recording was not closed. These are its finished episodes.")
                yield from recorded_blocks(folder, conversion)
            else:
                conversion.inherit(view.about)
                yield from blocks_of(view, keeps_video=conversion.options.get("images") == "video")
        except (StoreError, DamagedFileError) as error:
            # The reader's remedy is for a store on the user's own disk.
            problem = str(error).replace(how_to_mend(folder), "Get a fresh copy of it.").replace(name, source.name)
            is_damaged = isinstance(error, DamagedFileError) or how_to_mend(folder) in str(error)
            raise (DamagedFileError if is_damaged else FormatError)(problem) from error


FORMAT = Format(name="store", version=1, detect=_detect, read=_read, priority=2)
