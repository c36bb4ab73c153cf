"""Filling a folder with the store for a request, from the first origin that works."""

import shutil
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhub.core.format import Conversion, Format
from rlhub.core.guesses import with_option
from rlhub.core.source import LocalSource, Source, StoredSource
from rlhub.core.spec import Origin
from rlhub.core.threads import no_threads_left
from rlhub.errors import (
    DamagedFileError,
    DownloadError,
    FormatError,
    OfflineError,
    UnreachableError,
    UsageError,
)
from rlhub.fetch.addresses import check_online, mirrored, shown
from rlhub.loading import registry
from rlhub.loading.detection import format_of
from rlhub.loading.failures import changed, explained
from rlhub.loading.options import LIMITS
from rlhub.loading.request import Request
from rlhub.loading.room import Forecast, check_room, is_of_unknown_size
from rlhub.store.build import build_store
from rlhub.store.manifest import Manifest, Provenance

if TYPE_CHECKING:
    from rlhub.fetch.remote import RemoteSource
    from rlhub.streaming.pinning import PinningSource

_FRESH_STARTS = 3


def fill(folder: Path, request: Request, base: Callable[[], StoredSource] | None = None) -> Manifest:
    """Convert the request's source into an empty folder. `base` gives what a derived id is made from."""
    spec = request.spec
    if spec and spec.withdrawn:
        raise DownloadError(f"{spec.id} cannot be fetched: {spec.withdrawn.rstrip('.')}.")
    if spec:
        check_options(registry.find_format(spec.format), request)
    if base and spec and spec.derived_from and request.origins:
        source = base()
        check_room(folder, request, request.origins[0], is_downloaded=False)
        return _convert(folder, request, source)
    if request.table:
        return _convert(folder, request, request.table)
    if not request.origins:
        # A dataset that its converter records has no files to read.
        return _convert(folder, request, LocalSource(request.path or folder))

    failures: list[DownloadError | DamagedFileError] = []
    tried: set[str | Path] = set()
    for origin in request.origins:
        if (location := mirrored(origin.url) or origin.url) in tried:  # A mirror has one copy for http and https.
            continue
        tried.add(location)
        try:
            return _convert_origin(folder, request, origin)
        except DownloadError as error:
            failures.append(error)
        except DamagedFileError as error:
            failures.append(DamagedFileError(f"{shown(origin.url)}: {error}"))
    raise _no_origin_worked(request, failures)


def _convert_origin(folder: Path, request: Request, origin: Origin) -> Manifest:
    from rlhub.fetch.files import NotFoundError, StartOverError
    from rlhub.fetch.remote import RemoteSource
    from rlhub.streaming.pinning import PinningSource

    for starts_left in reversed(range(_FRESH_STARTS)):
        shutil.rmtree(folder)
        folder.mkdir()
        is_sample = bool(request.options.keys() & set(LIMITS))
        if request.stream:
            source: RemoteSource = PinningSource(origin, request.downloads, is_sample=is_sample)
        else:
            counts_store = is_of_unknown_size(request)
            source = RemoteSource(origin, request.downloads, is_sample=is_sample, counts_store=counts_store)
            _check_room(folder, request, origin)
        try:
            if isinstance(source, PinningSource):
                return _pin(folder, request, origin, source)
            manifest = _convert(folder, request, source, remote=source)
        except StartOverError:
            if not starts_left:
                raise
        except (FormatError, NotFoundError) as error:
            # Files of two versions need not fit together.
            may_differ = source.drop_changed() is not None
            if isinstance(error, FormatError):
                may_differ |= source.distrust(str(error)) and isinstance(error, DamagedFileError)
            if not (may_differ and starts_left):
                raise
        else:
            if request.mirror_to:
                source.copy_to(request.mirror_to)
            return manifest
    raise AssertionError("unreachable")


def _pin(folder: Path, request: Request, origin: Origin, source: "PinningSource") -> Manifest:
    """Fill a folder with a stream's tables, and with the versions of the files that hold its frames."""
    from rlhub.loading.streamable import streamed_format

    if (name := streamed_format(request, origin, source)) == "store":
        manifest = source.pin_store(folder)
    else:
        named = request if request.spec else replace(request, options=request.options | {"format": name})
        manifest = _convert(folder, named, source, remote=source)
    source.record(request.name, is_store=name == "store").write(folder)
    return manifest


def _check_room(folder: Path, request: Request, origin: Origin) -> None:
    location = mirrored(origin.url) or origin.url
    if isinstance(location, str) and not any(request.downloads.glob("*")):
        check_online(location)
    check_room(folder, request, origin, is_downloaded=isinstance(location, str))


def check_options(converter: Format, request: Request) -> None:
    shared = [option for option in ("split", "map", "bandit") if option in request.options]
    if twice := sorted(request.options.get("format_options", {}).keys() & set(shared)):
        raise UsageError(f"{twice[0]}= is also in format_options=. Give it once.")
    for option in (*shared, *request.options.get("format_options", ())):
        if option not in (*converter.options, "autoreset"):  # The writer sees to that one, for every format.
            takes = f"It takes: {', '.join(converter.options)}." if converter.options else "Leave it out."
            raise UsageError(f"{request.name} is in the format {converter.name}, which has no option {option}. {takes}")


def _warn_of_unread_options(converter: Format, request: Request, conversion: Conversion) -> None:
    """A format's option may be for another of its layouts, such as `delimiter` for a table in parquet."""
    given = {*request.options, *request.options.get("format_options", ())} - {"pattern"}  # Detection reads that one.
    for option in converter.options:
        if option in given and option not in conversion.options.looked_up:
            conversion.warn(f"The option {option} changed nothing, since it applies to nothing in this source.")


@no_threads_left()
def _convert(folder: Path, request: Request, source: Source, remote: "RemoteSource | None" = None) -> Manifest:
    spec, stamp = request.spec, request.stamp()
    if spec or request.table:
        converter, readable = registry.find_format(spec.format if spec else "table"), source
    else:
        with explained(request, source, stamp):
            named, pattern = request.options.get("format"), request.options.get("format_options", {}).get("pattern")
            converter, readable = format_of(source, named, has_map="map" in request.options, pattern=pattern)
    check_options(converter, request)
    options = {**(spec.options if spec else {}), **request.options.get("format_options", {}), **request.options}
    conversion = Conversion(options | (request.pin.storage_options() if request.pin else {}), spec)
    conversion.scratch = folder
    base = source if isinstance(source, StoredSource) else None
    for note in base.notes if base else ():
        conversion.note(note)

    def provenance(read_to_the_end: bool) -> Provenance:
        if read_to_the_end:
            source.finish()
        if request.stamp() != stamp:
            raise changed(request)
        _warn_of_unread_options(converter, request, conversion)
        doubt = remote.doubt() if remote else None
        if doubt and read_to_the_end:
            conversion.warn(
                f"{request.name} is not verified: {doubt}. Compare the number of steps with what its publisher "
                "states. refresh=True fetches it again."
            )
        registered: Provenance = {"family": spec.family, "revision": spec.revision} if spec else {}
        return {
            "name": request.name,
            **registered,
            "source": source.provenance() if request.origins or request.path or request.table else None,
            "stamp": stamp,
            "converter": {"name": converter.name, "version": converter.version},
            "options": request.options,
            "verified": read_to_the_end and not (doubt or request.stream) and (base is None or base.is_verified),
            "frame_bytes": conversion.source_frames.as_json(),
        }

    episodes = _episodes(converter, readable, conversion, request.name)
    with explained(request, source, stamp, converter), closing(episodes):
        return build_store(
            folder,
            episodes,
            conversion,
            label=request.name,
            provenance=provenance,
            expected_steps=spec.steps if spec else None,
            autoreset_option=partial(with_option, "autoreset"),
            offers_skipping=True,
            keeps_video=request.stream,
            before_writing=Forecast(request, conversion, remote.progress if remote else lambda: None),
        )


def _episodes(converter: Format, source: Source, conversion: Conversion, name: str) -> Generator[Any, None, None]:
    """The converter's episodes, with the source named in any complaint."""
    try:
        yield from converter.read(source, conversion)
    except FormatError as error:
        if source.name in str(error) or name in str(error):
            raise
        raise type(error)(f"{name}, read as {converter.name}: {str(error).rstrip('.')}.") from error


def _no_origin_worked(request: Request, failures: list[DownloadError | DamagedFileError]) -> Exception:
    listed = "".join(f"\n  {failure}" for failure in failures)
    hint = registry.nearest_ids(request.name) if request.spec and not registry.listed_spec(request.name) else ""
    if all(isinstance(failure, OfflineError) for failure in failures):
        return OfflineError(
            f"{request.name} is not in the cache, and RLHUB_OFFLINE is set.{hint} "
            f"Unset it, or point RLHUB_MIRROR at a folder that has the data:{listed}"
        )
    is_unreachable = any(isinstance(failure, UnreachableError) for failure in failures) and not any(
        isinstance(failure, DamagedFileError) for failure in failures
    )
    return (UnreachableError if is_unreachable else DownloadError)(
        f"Could not get {request.name}.{hint}{listed}\n{'Try again later: what has arrived is kept. ' * is_unreachable}"
        "If you have a local copy, pass its path to load_dataset "
        "or `rlhub convert`, or point RLHUB_MIRROR at it."
    )
