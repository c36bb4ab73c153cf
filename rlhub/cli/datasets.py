"""`rlhub list`, `info`, `convert` and `verify`."""

import os
from pathlib import Path
from typing import Any

import click

from rlhub.cli.facts import readable, spec_facts, store_facts
from rlhub.cli.options import Resolver, dataset_options, refuse_dataset_options, store_options
from rlhub.cli.output import echo, json_option, print_facts, print_json, print_table
from rlhub.core.progress import logger
from rlhub.core.spec import DatasetSpec
from rlhub.core.wording import format_bytes, one_line
from rlhub.dataset.dataset import view_behind
from rlhub.dataset.scoring import id_can_be_scored
from rlhub.dataset.sizes import sizes_by_images
from rlhub.dataset.summary import size_line
from rlhub.errors import StoreError, UnknownDatasetError
from rlhub.loading import registry
from rlhub.loading.convert import check_options
from rlhub.loading.load import cached, cached_part, load
from rlhub.loading.load import convert as convert_to
from rlhub.loading.request import Request
from rlhub.store.reader import verify_store


def _is_pattern(name: str) -> bool:
    return any(character in name for character in "*?[") and "://" not in name and not os.path.exists(name)


def matching(pattern: str) -> list[DatasetSpec]:
    specs = registry.list_datasets(pattern)
    if not specs and not _is_pattern(pattern):
        specs = registry.list_datasets(f"{pattern}:*") or registry.list_datasets(f"*{pattern}*")
    if not specs:
        raise UnknownDatasetError(f"No id matches {pattern!r}.{registry.nearest_ids(pattern)} See `rlhub list`.")
    return specs


def expanded(names: tuple[str, ...]) -> list[str]:
    """Dataset names, with each pattern replaced by the ids that it matches."""
    groups = ([f"{s.family}:{s.id}" for s in matching(name)] if _is_pattern(name) else [name] for name in names)
    return list(dict.fromkeys(name for group in groups for name in group))


@click.command("list")
@click.argument("pattern", default="*")
@json_option
def list_(pattern: str, as_json: bool) -> None:
    """List the ids that match PATTERN: a word, a family, or a pattern such as 'bigfish-*'."""
    specs = matching(pattern)
    if as_json:
        names = ("id", "family", "steps", "disk_bytes", "licence", "withdrawn")
        print_json([{n: getattr(spec, n) for n in names} | {"can_be_scored": id_can_be_scored(spec)} for spec in specs])
        return
    rows = (
        (
            spec.id,
            spec.family,
            spec.steps and f"{spec.steps:,}",
            spec.disk_bytes and format_bytes(spec.disk_bytes),
            {True: "yes", False: "no", None: "maybe"}[id_can_be_scored(spec)],
            "withdrawn" if spec.withdrawn else (spec.licence or "").partition(" (")[0],
        )
        for spec in specs
    )
    print_table(("id", "family", "steps", "on disk", "scored", "licence"), rows)


def _store_of(request: Request) -> Path | None:
    return request.path if request.is_store else cached(request)


@click.command()
@click.argument("dataset")
@json_option
@dataset_options
def info(dataset: str, request_for: Resolver, as_json: bool) -> None:
    """Describe a dataset. An id that is not in the cache is described without fetching it."""
    request = request_for(dataset)
    facts: dict[str, Any] = spec_facts(request.spec) if request.spec else {"id": request.name}
    if request.spec is None or request.stream or _store_of(request):
        stored = load(request)
        facts |= store_facts(stored) | {"disk_bytes_by_images": sizes_by_images(view_behind(stored))}
    elif (part := cached_part(request)) is not None:
        facts |= store_facts(part)
    else:
        check_options(registry.find_format(request.spec.format), request)
        if request.options:
            logger.warning("It is not in the cache with these options, so this describes the whole dataset.")
        if request.spec.format == "lerobot" and not request.spec.disk_bytes:
            logger.warning("With --stream, info fetches the tables and no frames, and gives the sizes.")
        if not registry.listed_spec(dataset):
            logger.warning(
                "%s is in no table, and the Hub was not asked about it.%s", dataset, registry.nearest_ids(dataset)
            )
    if as_json:
        print_json(facts)
    else:
        print_facts(readable(facts))


def print_store(name: str, facts: dict[str, Any]) -> None:
    echo(f"{one_line(name)}: {size_line(facts['steps'], facts['episodes'])}", err=True)
    echo(facts["path"])


@click.command()
@click.argument("source")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--overwrite", is_flag=True, help="Replace a store that is already at OUT.")
@json_option
@store_options
def convert(source: str, out: Path, request_for: Resolver, overwrite: bool, as_json: bool) -> None:
    """Convert SOURCE into a store at OUT, outside the cache."""
    request = request_for(source)
    facts = store_facts(convert_to(request, out.expanduser().resolve(), overwrite=overwrite))
    if as_json:
        print_json(facts)
    else:
        print_store(request.name, facts)


@click.command()
@click.argument("dataset")
@json_option
@store_options
def verify(dataset: str, request_for: Resolver, as_json: bool) -> None:
    """Check every byte of a dataset's store against its manifest."""
    request = request_for(dataset)
    if request.is_store:
        refuse_dataset_options(request_for, "a store is verified as a whole")
    if (path := _store_of(request)) is None:
        same = " with the same options" if request.options else ""
        raise StoreError(f"{request.name} is neither a store nor in the cache. Run `rlhub download`{same} first.")
    store = verify_store(path)
    files = len(store.manifest["files"])
    if as_json:
        print_json({"ok": True, "path": path, "files": files, "bytes": store.size, "digest": store.manifest["digest"]})
    else:
        echo(f"OK: {files} files ({format_bytes(store.size)}) in {one_line(path)} match the manifest.")


COMMANDS = (list_, info, convert, verify)
