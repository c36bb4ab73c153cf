"""Which sources can be streamed, and what is said of the others."""

from contextlib import suppress
from pathlib import Path

from rlhub.core.source import Source
from rlhub.core.spec import Origin
from rlhub.errors import CannotListError, FormatError, UsageError
from rlhub.fetch.addresses import shown
from rlhub.fetch.files import NotFoundError
from rlhub.fetch.remote import RemoteSource
from rlhub.loading import registry
from rlhub.loading.detection import format_of
from rlhub.loading.request import Request
from rlhub.store.manifest import JOURNAL, MANIFEST

STREAMABLE = ("store", "lerobot")
_MOST_BYTES_TO_TELL = 4 << 20


def refusal(request: Request, what: str) -> UsageError:
    return UsageError(
        f"{request.name} {what}, and only a LeRobot repository or a store's folder can be streamed. Leave stream=True "
        "out to download it, or a part with max_steps=. `rlhub push DATASET OWNER/NAME --as store` publishes any "
        "dataset in a form that streams."
    )


class _Glance(RemoteSource):
    """A source of which no large file is fetched, since all that is wanted is the name of its format."""

    def path(self, name: str = "") -> Path:
        self.head(name)
        if (self._file(name).size or _MOST_BYTES_TO_TELL) >= _MOST_BYTES_TO_TELL:
            raise FormatError(f"{self.label(name)} is large")
        return super().path(name)


def streamed_format(request: Request, origin: Origin, folder: Source) -> str:
    """One of `STREAMABLE`. `folder` is the origin, taken as a folder even if its URL does not end like one."""
    if named := request.spec.format if request.spec else request.options.get("format"):
        return str(named)
    if folder.has(MANIFEST):
        if folder.has(JOURNAL):
            raise refusal(request, "is a recording that was not closed")
        return "store"
    with suppress(CannotListError):
        if registry.find_format("lerobot").detect(folder):
            return "lerobot"
    with suppress(FormatError, CannotListError, NotFoundError):
        found, _ = format_of(_Glance(origin, request.downloads, is_sample=True), None, has_map=False)
        raise refusal(request, f"is in the format {found.name}")
    raise UsageError(
        f"{shown(origin.url)} has no {MANIFEST} and no meta/info.json, so it is no store's folder and no LeRobot "
        "repository. Check the address. Leave stream=True out to download data in any other format."
    )
