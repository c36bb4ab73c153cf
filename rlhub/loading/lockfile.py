"""Lock files: what each dataset was made from and what it came to, so that another machine gets the same or nothing."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from rlhub.core.blame import refusal
from rlhub.core.spec import Origin
from rlhub.errors import LockError
from rlhub.fetch.addresses import shown
from rlhub.store.image_encoding import COMPRESSED_V1
from rlhub.store.manifest import ConverterEntry, Manifest, digest_of, write_json
from rlhub.store.staging import new_file

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Pin:
    id: str
    """`family:id`, or a URL."""
    options: dict[str, Any]
    revision: str | None
    url: str | None
    commit: str | None
    files: list[dict[str, Any]]
    converter: ConverterEntry
    steps: int
    episodes: int
    digest: str
    """The digest of the stored values. It alone decides; the rest finds the same source, and explains a refusal."""
    store_version: int
    """The format version of the locked store, since the digest covers how frames are compressed."""

    @staticmethod
    def of(id: str, manifest: Manifest) -> "Pin":
        provenance = manifest["provenance"]
        source = provenance["source"] or {}
        return Pin(
            id=id,
            options=provenance["options"],
            converter=provenance["converter"],
            revision=provenance.get("revision"),
            url=source.get("url"),
            commit=source.get("commit"),
            files=source.get("files", []),
            steps=manifest["steps"],
            episodes=manifest["episodes"],
            digest=manifest["digest"],
            store_version=manifest["format_version"],
        )

    @property
    def key(self) -> tuple[str, str]:
        return self.id, digest_of(self.options)

    def applied_to(self, origins: Iterable[Origin]) -> tuple[Origin, ...]:
        """The origins, with the one that was locked first, and at its commit."""
        pinned = [replace(o, commit=self.commit) if shown(o.url) == self.url else o for o in origins]
        return tuple(sorted(pinned, key=lambda origin: shown(origin.url) != self.url))

    def storage_options(self) -> dict[str, Any]:
        """What a conversion needs, beside the locked options, to store frames as they were stored."""
        return (
            {"images": COMPRESSED_V1} if self.store_version == 1 and self.options.get("images") == "compressed" else {}
        )

    def check(self, manifest: Manifest) -> None:
        if manifest["digest"] == self.digest:
            return
        now = Pin.of(self.id, manifest)
        locked = {file["url"]: file.get("sha256") for file in self.files}
        changed = [f for f in now.files if None not in (locked.get(f["url"]), f.get("sha256")) and f not in self.files]
        if changed:
            url = changed[0]["url"]
            cause = f"{url} has the SHA-256 digest {changed[0]['sha256']}, where {locked[url]} was locked"
        elif now.converter != self.converter:
            cause = f"it was locked with the converter {_named(self.converter)}, and this is {_named(now.converter)}"
        else:
            cause = f"its values have the digest {now.digest}, where {self.digest} was locked"
        raise LockError(
            f"{self.id} is not the data in the lock file: {cause}. Nothing was added to the cache. Point RLHUB_MIRROR "
            "at a copy of the locked files, use the rlhub that wrote the lock, or accept the change with `rlhub lock`."
        )


def _named(converter: ConverterEntry) -> str:
    return f"{converter.get('name')} version {converter.get('version')}"


def _pin(entry: dict[str, Any]) -> Pin:
    entry = {"store_version": 1} | entry
    kinds = {"id": str, "options": dict, "files": list, "converter": dict, "digest": str, "store_version": int}
    for name, kind in (kinds | dict.fromkeys(("revision", "url", "commit"), str | None)).items():
        if not isinstance(entry[name], kind):
            raise ValueError(f"{name} is {entry[name]!r:.40}")
    if not all(isinstance(file["url"], str) for file in entry["files"]):
        raise ValueError("a file has no URL")
    return Pin(**{field.name: entry[field.name] for field in fields(Pin)})


def read_lock(path: Path) -> list[Pin]:
    try:
        content = json.loads(path.read_bytes())
        if content["lock_version"] > FORMAT_VERSION:
            raise LockError(
                f"{path} has lock version {content['lock_version']}, and this rlhub reads up to {FORMAT_VERSION}. "
                "Upgrade rlhub."
            )
        return [_pin(entry) for entry in content["datasets"]]
    except FileNotFoundError:
        raise LockError(f"There is no lock file {path}. Write one with `rlhub lock ID...`.") from None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        if refused := refusal(path, error):
            raise LockError(*refused.args) from error
        if isinstance(error, IsADirectoryError):
            raise LockError(f"{path} is a folder. Name the file that `rlhub lock` wrote.") from error
        raise LockError(
            f"{path} cannot be read as a lock file ({error!r}). Restore it, or remove it and run `rlhub lock`."
        ) from error


def write_lock(path: Path, pins: Iterable[Pin]) -> None:
    """Write a lock file. Of pins with one id and the same options, the last counts."""
    distinct = {pin.key: asdict(pin) for pin in pins}
    with new_file(path, overwrite=True) as staged:
        write_json(staged, {"lock_version": FORMAT_VERSION, "datasets": [distinct[key] for key in sorted(distinct)]})
