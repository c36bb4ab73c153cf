"""`stream.json`, which lies beside a stream's tables."""

import json
from dataclasses import dataclass
from pathlib import Path

from rlhub.errors import StoreError
from rlhub.fetch.addresses import hub_address
from rlhub.fetch.ranges import Version
from rlhub.store.manifest import how_to_mend, write_json

_RECORD = "stream.json"


@dataclass(frozen=True)
class Record:
    """What a stream is pinned to. Its URL holds no secret."""

    name: str
    url: str
    commit: str | None
    versions: dict[str, Version]
    is_store: bool
    """Whether the host has a store, and not another format whose tables were converted."""

    @property
    def address(self) -> str:
        """What `load_dataset` takes to open it again, and on the Hub at the same commit."""
        hub = hub_address(self.url)
        return f"hf://{hub.repo}@{self.commit}/{hub.path}".rstrip("/") if hub and self.commit else self.url

    def write(self, folder: Path) -> None:
        write_json(folder / _RECORD, vars(self))

    @staticmethod
    def read(folder: Path) -> "Record":
        try:
            fields = json.loads((folder / _RECORD).read_bytes())
            return Record(**fields | {"versions": {name: Version(*v) for name, v in fields["versions"].items()}})
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise StoreError(f"{folder / _RECORD} cannot be read ({error!r}). {how_to_mend(folder)}") from error
