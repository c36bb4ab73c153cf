"""`rlhub download` and `lock`: many datasets at once, where one failure does not stop the rest."""

import functools
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from rlhub.cli.datasets import expanded, print_store
from rlhub.cli.facts import store_facts
from rlhub.cli.options import Resolver, refuse_dataset_options, store_options
from rlhub.cli.output import complain, echo, for_command, json_option, print_json
from rlhub.core.wording import counted
from rlhub.errors import DataWarning, RlhubError, UsageError
from rlhub.loading.load import load
from rlhub.loading.lockfile import Pin, read_lock, write_lock
from rlhub.loading.request import Request, pinned, resolve
from rlhub.store.manifest import read_manifest

_refresh_option = click.option("--refresh", "--force", is_flag=True, help="Fetch and convert again.")
_jobs_option = click.option("--jobs", type=click.IntRange(1), help="How many datasets to prepare at once.")


def _prepare(request: Request, refresh: bool) -> dict[str, Any]:
    try:
        return store_facts(load(request, refresh=refresh, as_store=True))
    except RlhubError as error:
        return {"error": str(error)}
    except Exception as error:  # Such as a fault in one plug-in's converter.
        return {"error": f"{request.name}: {error!r}. For a traceback, load it in Python."}


def _prepare_in_worker(request: Request, refresh: bool) -> dict[str, Any]:
    """Its warnings go back with the result, for the command to show."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        return _prepare(request, refresh) | {"warnings": [f"{request.name}: {one.message}" for one in caught]}


def _prepare_all(
    requests: list[Request], *, refresh: bool, jobs: int | None, ray: str | None = None, quiet: bool
) -> list[dict[str, Any]]:
    from rlhub.core import processes

    work = functools.partial(_prepare_in_worker, refresh=refresh)
    finished: Iterable[tuple[Request, Any]]
    if ray:
        finished = processes.on_ray(work, requests, ray, most=jobs)
    elif jobs and min(jobs, len(requests)) > 1:
        finished = processes.locally(work, requests, jobs)
    else:
        finished = ((request, _prepare(request, refresh)) for request in requests)
    results = {}
    for request, result in finished:
        facts = {"error": f"{request.name}: {result}"} if isinstance(result, Exception) else result
        for message in facts.pop("warnings", ()):
            warnings.warn(message, DataWarning, stacklevel=1)
        if "error" in facts:
            complain(facts["error"])
            facts["error"] = for_command(facts["error"])
        elif not quiet:
            print_store(request.name, facts)
        results[id(request)] = {"id": request.name, **facts}
    return [results[id(request)] for request in requests]


def _exit_if_any_failed(results: list[dict[str, Any]]) -> None:
    if failed := [result["id"] for result in results if "error" in result]:
        if len(results) > 1:
            complain(f"{len(failed)} of {counted(len(results), 'dataset')} failed: {', '.join(failed)}.")
        raise SystemExit(1)


def _all_locked(request_for: Resolver) -> list[Request]:
    given = request_for.keywords
    if not given["lock"] or given["options"] or given["revision"]:
        raise UsageError("Name a dataset, or give only --lock FILE to get all that a lock file has.")
    return [pinned(resolve(pin.id, pin.options), pin) for pin in read_lock(Path(given["lock"]).expanduser())]


@click.command()
@click.argument("datasets", nargs=-1)
@_refresh_option
@_jobs_option
@click.option("--ray", metavar="ADDRESS", help="Spread them over a Ray cluster whose nodes share RLHUB_HOME.")
@click.option("--mirror-to", type=click.Path(file_okay=False, path_type=Path), help="Also fill this RLHUB_MIRROR.")
@json_option
@store_options
def download(
    datasets: tuple[str, ...], request_for: Resolver, mirror_to: Path | None, as_json: bool, **how: Any
) -> None:
    """Fetch and convert datasets into the cache, and print their paths. Patterns such as 'maze-*' work."""
    # All names first, so that a typing error does not surface hours later.
    requests = [request_for(name) for name in expanded(datasets)] or _all_locked(request_for)
    if store := next((request for request in requests if request.is_store), None):
        refuse_dataset_options(request_for, f"{store.name} is already a store, whose own path is printed")
    if mirror_to:
        if local := next((request.path for request in requests if request.path), None):
            raise UsageError(f"{local} is local, and a mirror stands in for hosts. Copy it yourself.")
        requests = [replace(request, mirror_to=mirror_to.expanduser().resolve()) for request in requests]
    results = _prepare_all(requests, quiet=as_json, **how)
    if as_json:
        print_json(results)
    _exit_if_any_failed(results)


@click.command()
@click.argument("datasets", nargs=-1, required=True)
@click.option("--out", "-o", default="rlhub.lock", type=click.Path(dir_okay=False, path_type=Path), show_default=True)
@_refresh_option
@_jobs_option
@json_option
@store_options
def lock(datasets: tuple[str, ...], request_for: Resolver, out: Path, as_json: bool, **how: Any) -> None:
    """Add datasets to a lock file, fetching them if need be. With --lock, others then get the same data or an error."""
    requests, out = [request_for(name) for name in expanded(datasets)], out.expanduser()
    ids = [request.portable_id for request in requests]
    earlier = read_lock(out) if out.exists() else []
    results = _prepare_all(requests, quiet=True, **how)
    pins = [Pin.of(id, read_manifest(r["path"])) for id, r in zip(ids, results, strict=True) if "error" not in r]
    if pins:
        write_lock(out, [*earlier, *pins])
    if as_json:
        print_json({"path": out, "datasets": [vars(pin) for pin in pins]})
    elif pins:
        echo(out)
    _exit_if_any_failed(results)


COMMANDS = (download, lock)
