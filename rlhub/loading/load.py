"""`load_dataset`: registry, fetch, converter and store, joined through the cache."""

import os
import shutil
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlhub.core.blame import refusals_explained
from rlhub.core.home import home
from rlhub.core.source import StoredSource
from rlhub.core.trees import KeyLike
from rlhub.dataset.dataset import Dataset, open_store, view_behind
from rlhub.dataset.saving import blocks_of, write_view
from rlhub.errors import DataWarning, DiskSpaceError, OfflineError, RlhubError, StoreError, UnreachableError, check_flag
from rlhub.fetch.addresses import place_in
from rlhub.loading import registry
from rlhub.loading.convert import fill
from rlhub.loading.data_frames import DataFrame
from rlhub.loading.options import LIMITS, checked_options
from rlhub.loading.parts import check_store_options, part_of, wider_requests
from rlhub.loading.request import Request, resolve
from rlhub.store import cache, staging
from rlhub.store.manifest import Manifest, digest_of, read_manifest


def load_dataset(
    source: str | os.PathLike[str] | DataFrame,
    *,
    format: str | None = None,
    split: str | None = None,
    keys: str | Iterable[KeyLike] | None = None,
    max_steps: int | None = None,
    max_episodes: int | None = None,
    map: Mapping[str, Any] | None = None,
    time_limit: int | None = None,
    discrete: bool | None = None,
    bandit: bool = False,
    image_size: int | tuple[int, int] | None = None,
    images: str = "raw",
    skip_bad_episodes: bool = False,
    format_options: Mapping[str, Any] | None = None,
    revision: str | None = None,
    lock: str | os.PathLike[str] | None = None,
    refresh: bool = False,
    stream: bool = False,
) -> Dataset:
    """Open a dataset, fetching and converting it first unless the cache has it.

    Args:
        source: An id, a path, a URL (also `s3://` and `gs://`) or `hf://owner/name`. It may also be a pandas, polars
            or Arrow table, which is read as its parquet file would be, and cached by its content.
        format: The source's format. By default it is detected from the content.
        split: Which split to take, for formats that have them.
        keys: Keep only these fields, with dots for nesting. Rewards and flags are always kept.
        max_steps: Take the first whole episodes that reach this many steps, and stop the transfer there.
        max_episodes: Take at most this many episodes.
        map: The source's names for rlhub's fields, for formats whose names are free.
        time_limit: Episodes of exactly this length were cut short, whatever their flags say.
        discrete: Whether actions are discrete. By default, one integer a step is.
        bandit: Each row of a table is one decision, and becomes a terminated episode of one step.
        image_size: Resize frames to this side, or to (height, width).
        images: `compressed` keeps frames compressed on disk, without loss, and decodes them when read.
            `video` keeps the source's video as it is, and compresses any other frames.
            `compressed-v1` is slower to sample, and gives the store and the digest that rlhub 0.1 does.
        skip_bad_episodes: Leave out inconsistent episodes, and record them, instead of failing.
        format_options: Settings of one format, such as a table's decimal mark. See docs/formats.md.
        revision: A Hub branch, tag or commit, or an earlier revision of a registry entry.
        lock: A file that `rlhub lock` wrote. The result is then exactly the data that it names, or a `LockError`.
        refresh: Fetch and convert again. The cached copy stays in use if that fails.
        stream: Fetch only the tables of a LeRobot repository or of a remote store, and its frames as batches need
            them. See docs/streaming.md.

    Returns:
        The dataset. Its files are memory-mapped, so opening it takes little time or memory.

    Raises:
        UnknownDatasetError: `source` is no id, path or URL.
        DownloadError: The files are not in the cache, and cannot be fetched.
        FormatError: The files cannot be read exactly.
        AccessError: The system keeps them from being read, by permissions or a limit.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("pendulum-mixed", max_episodes=5)
        >>> len(ds), ds.num_episodes
        (1000, 5)
        >>> ds[0]["observation"].shape
        torch.Size([3])
    """
    options = checked_options(
        format=format,
        split=split,
        keys=keys,
        max_steps=max_steps,
        max_episodes=max_episodes,
        map=map,
        time_limit=time_limit,
        discrete=discrete,
        bandit=bandit,
        image_size=image_size,
        images=images,
        skip_bad_episodes=skip_bad_episodes,
        format_options=format_options,
    )
    return load(resolve(source, options, revision, lock, stream), refresh=check_flag("refresh", refresh))


@refusals_explained("the cache")
def load(request: Request, *, refresh: bool = False, as_store: bool = False) -> Dataset:
    """The request's dataset. Unless it is wanted `as_store`, it may be a view of a store that holds more."""
    if request.stream:
        from rlhub.loading.streams import load_stream

        return load_stream(request, refresh=refresh)
    if request.path and request.is_store:
        check_store_options(request)
        dataset = part_of(open_store(request.path), request.options)
        if refresh:
            message = f"{request.name} is a store, which has no source to refresh from. It was opened as it is."
            warnings.warn(message, DataWarning, stacklevel=3)
        return dataset
    if not refresh and (path := _ready(request)):
        return open_store(path)
    with cache.lock(request.source_key):
        staging.restore_in(request.folder)
        try:
            path = (None if refresh else _ready(request)) or _build(request, refresh=refresh)
        except RlhubError as error:
            if refresh:
                raise
            # Without working locks, another process may have finished first and cleared the downloads.
            if path := _ready(request):
                return open_store(path)
            cannot_build = isinstance(error, StoreError | DiskSpaceError | UnreachableError)
            if cannot_build and not as_store and (part := cached_part(request)) is not None:
                return part
            if (path := _outdated(request, error)) is None:
                raise
    return open_store(path)


def cached_part(request: Request) -> Dataset | None:
    """The request as a view of a cached store that holds more, which takes no writing and no source."""
    wider = () if request.pin or request.mirror_to else wider_requests(request)
    path = next(filter(None, map(cached, wider)), None)
    return part_of(open_store(path), request.options) if path else None


def _ready(request: Request) -> Path | None:
    """The cached store, unless a mirror that is to be filled lacks some of its source."""
    path = cached(request)
    if path and request.mirror_to:
        for file in (read_manifest(path)["provenance"]["source"] or {}).get("files", ()):
            copy = place_in(request.mirror_to, file["url"])
            if not copy.is_file() or file.get("size") not in (None, copy.stat().st_size):
                return None
    return path


@refusals_explained("the cache")
def cached(request: Request) -> Path | None:
    """The store that the current converter made from the source as it is now, or the one that a lock names."""
    builds = cache.builds_in(request.folder)
    if request.pin:
        builds += cache.builds_in(request.pinned_folder)
        return next((path for path in builds if read_manifest(path)["digest"] == request.pin.digest), None)
    stamp = request.stamp() if builds else None
    for path in builds:
        provenance = read_manifest(path)["provenance"]
        converter = registry.formats().get(provenance["converter"]["name"])
        is_current = converter is None or converter.version <= provenance["converter"]["version"]
        if is_current and provenance["stamp"] == stamp:
            return path
    return None


def find_cached(digest: str) -> Dataset | None:
    """The cached dataset with this content, wherever it came from."""
    found = (entry.path for entry in cache.entries() if entry.manifest and entry.manifest["digest"] == digest)
    if (dataset := next(map(open_store, found), None)) is not None:
        return dataset
    from rlhub.loading.streams import find_stream

    return find_stream(digest)


def _outdated(request: Request, error: RlhubError) -> Path | None:
    """An older converter's store, where the source cannot be had for a new one, or the cache cannot be written."""
    is_read_only = isinstance(error, StoreError) and cache.is_read_only()
    unreachable = isinstance(error, OfflineError) or (request.spec and request.spec.withdrawn)
    if not (unreachable or is_read_only) or request.pin or request.mirror_to:
        return None
    stamp = request.stamp()
    builds = [path for path in cache.builds_in(request.folder) if read_manifest(path)["provenance"]["stamp"] == stamp]
    if builds:
        reason = "the cache is read-only" if is_read_only else "its source cannot be fetched now"
        warnings.warn(f"{request.name} was built by an older converter, and {reason}.", DataWarning, stacklevel=4)
    return builds[0] if builds else None


def _build(request: Request, *, refresh: bool) -> Path:
    with staging.staging_folder(home() / "staging") as folder:
        manifest = _write(folder, request, refresh=refresh)
        provenance = manifest["provenance"]
        # Named by content: processes that race to build one store all aim at one place, and one wins.
        name = digest_of([manifest["digest"], provenance["converter"], provenance["stamp"]])[:12]
        has_others = any(build.name != name for build in cache.builds_in(request.folder))
        target = (request.pinned_folder if has_others else request.folder) / name
        staging.publish(folder, target, replace=refresh)
    _drop_downloads(request, manifest)
    return target


def _write(folder: Path, request: Request, *, refresh: bool) -> Manifest:
    whole = request.unlimited()
    if refresh:
        shutil.rmtree(request.downloads, ignore_errors=True)
    elif not (request.pin or request.mirror_to) and (path := cached(whole)):
        dataset = open_store(path)
        part = part_of(dataset, {name: value for name, value in request.options.items() if name in LIMITS})
        return write_view(folder, view_behind(part), dataset.manifest["provenance"] | {"options": request.options})
    manifest = fill(folder, request, partial(_base_of, request, refresh=refresh))
    if request.pin:
        if manifest["digest"] != request.pin.digest:
            shutil.rmtree(request.downloads, ignore_errors=True)  # The host may come to serve the right bytes again.
        request.pin.check(manifest)
    return manifest


def _base_of(request: Request, *, refresh: bool) -> StoredSource:
    """The store that a derived id is made from, with every field. It stays in the cache for the id's relatives."""
    assert request.spec is not None
    given = request.options.get("format_options", {}) | request.options
    options = {name: given[name] for name in ("split", *LIMITS) if name in given}
    base = replace(resolve(f"{request.spec.family}:{request.spec.derived_from}", options), mirror_to=request.mirror_to)
    if not refresh and cached(base.unlimited()):
        base = base.unlimited()
    elif "images" in given:
        base = replace(base, options=options | {"images": given["images"]})
    view = view_behind(load(base, refresh=refresh, as_store=True))
    assert view.store is not None
    return StoredSource(view.store.path, partial(blocks_of, view), view.about)


def _drop_downloads(request: Request, manifest: Manifest) -> None:
    # After a part, the download stays: the whole will go on from there.
    if manifest["provenance"]["verified"] or not request.options.keys() & set(LIMITS):
        shutil.rmtree(request.downloads, ignore_errors=True)


def convert(request: Request, out: Path, *, overwrite: bool) -> Dataset:
    """Write a request's store to a folder of the user's choosing, and not to the cache."""
    if request.is_store or cached(request):
        return load(request).save(out, overwrite=overwrite)
    if request.path and out.is_relative_to(request.path):
        raise StoreError(f"{out} is inside the source, which it would change. Choose a path outside it.")
    with staging.new_store(out, overwrite=overwrite) as folder:
        manifest = _write(folder, request, refresh=False)
    _drop_downloads(request, manifest)
    return open_store(out)
