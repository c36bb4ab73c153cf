"""`rlhub cache`."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click

from rlhub.cli.datasets import expanded
from rlhub.cli.options import Resolver, refuse_dataset_options, store_options
from rlhub.cli.output import echo, json_option, print_json, print_table
from rlhub.core.home import home
from rlhub.core.wording import format_bytes
from rlhub.errors import UsageError, did_you_mean
from rlhub.loading import registry
from rlhub.loading.lockfile import read_lock
from rlhub.store import cache as folders
from rlhub.store.manifest import digest_of


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """Show and tidy the cache. RLHUB_HOME moves it."""
    if context.invoked_subcommand is None:
        context.invoke(list_, as_json=as_json)
    elif as_json:
        context.default_map = {context.invoked_subcommand: {"as_json": True}}


def _described(entry: folders.Entry) -> dict[str, Any]:
    manifest = entry.manifest
    return {
        "id": entry.name,
        "steps": manifest["steps"] if manifest else None,
        "bytes": folders.size_of(entry.path),
        "options": manifest["provenance"].get("options", {}) if manifest else {},
        "state": "unreadable" if not manifest else "superseded" if entry.superseded else "current",
        "path": entry.path,
    }


def _described_streams() -> list[dict[str, Any]]:
    from rlhub.streaming import folders as streams

    return [
        _described(entry) | {"stream": True, "fetched_bytes": streams.fetched_bytes(streams.frames_of(entry.path))}
        for entry in streams.entries()
    ]


@cache.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the cached stores, and the streams with the frames that they have fetched."""
    from rlhub.streaming import folders as streams

    stores = [*map(_described, folders.entries()), *_described_streams()]
    if as_json:
        print_json(stores)
        return
    rows = []
    for store in stores:
        options = " ".join(f"{name}={value}" for name, value in store["options"].items())
        steps = store["steps"] and f"{store['steps']:,}"
        fetched = f" + {format_bytes(store['fetched_bytes'])} streamed" if "stream" in store else ""
        rows.append((store["id"], steps, format_bytes(store["bytes"]) + fetched, store["state"], options))
    print_table(("id", "steps", "size", "state", "options"), rows)
    # The files of fetched frames have holes, which take no room.
    total = folders.size_of(home()) - folders.size_of(streams.root()) + streams.size()
    echo(f"{format_bytes(total)} in {home()}, downloads included", err=True)


def _is_named(entry: folders.Entry, name: str) -> bool:
    spec = registry.listed_spec(name)
    path = Path(name).resolve()
    is_local_source = spec is None and path.exists() and path.name == entry.name
    return fnmatchcase(entry.name, spec.id if spec else name) or entry.path.resolve() == path or is_local_source


def _report(freed: int, as_json: bool, **more: Any) -> None:
    if as_json:
        print_json({"freed_bytes": freed, **more})
    else:
        echo(f"Freed {format_bytes(freed)}.")


@cache.command()
@click.argument("names", nargs=-1, required=True)
@json_option
def remove(names: tuple[str, ...], as_json: bool) -> None:
    """Delete every cached store and stream of these ids, patterns or paths."""
    from rlhub.streaming import folders as streams

    entries = [*folders.entries(), *streams.entries()]
    for name in names:
        if not any(_is_named(entry, name) for entry in entries):
            hint = did_you_mean(name, (entry.name for entry in entries))
            raise UsageError(f"Nothing in the cache is called {name!r}.{hint} See `rlhub cache list`.")
    doomed = [entry for entry in entries if any(_is_named(entry, name) for name in names)]
    freed = sum((streams if isinstance(entry, streams.Entry) else folders).remove(entry.path) for entry in doomed)
    _report(freed, as_json, removed=[entry.name for entry in doomed])


@cache.command()
@json_option
def prune(as_json: bool) -> None:
    """Delete superseded stores, partial downloads, streamed frames and what killed processes left behind."""
    from rlhub.streaming import folders as streams

    _report(folders.prune() + streams.prune(), as_json)


@cache.command()
@click.argument("datasets", nargs=-1)
@json_option
@store_options
def key(datasets: tuple[str, ...], request_for: Resolver, as_json: bool) -> None:
    """Print a key for a CI cache. It changes only when the stores of DATASETS, or of any id, would."""
    requests = [request_for(name) for name in expanded(datasets)]
    parts: list[Any] = [[r.portable_id, r.identity, r.options, r.pin and r.pin.digest] for r in requests]
    if not requests:
        refuse_dataset_options(request_for, "no dataset is named", but="lock")
    if lock := not requests and request_for.keywords["lock"]:
        parts = [[pin.key, pin.digest] for pin in read_lock(Path(lock).expanduser())]
    elif not requests:
        parts = [[spec.family, spec.id, spec.revision, dict(spec.options)] for spec in registry.list_datasets()]
    used = {request.spec.format if request.spec else request.options.get("format") for request in requests}
    converters = {f.name: f.version for f in registry.formats().values() if not used or {f.name, None} & used}
    text = f"rlhub-1-{digest_of([sorted(map(digest_of, parts)), converters])[:20]}"
    if as_json:
        print_json({"key": text, "path": home()})
    else:
        echo(text)


COMMANDS = (cache,)
