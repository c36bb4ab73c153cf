"""What a converter is, and what it is handed."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from rlhub.core.bad_episodes import BadEpisodes
from rlhub.core.episode import OBSERVATION, REWARD, TERMINATED, TRUNCATED, Block, Episode
from rlhub.core.field_types import FUNCTION, NUMBER, TEXT, TEXTS, check_fields
from rlhub.core.source import Source
from rlhub.core.source_frames import SourceFrames
from rlhub.core.spec import DatasetSpec, Description
from rlhub.core.threads import cores, ordered_map
from rlhub.core.trees import Key, dotted, keys_by_name, names_of
from rlhub.core.watched_options import WatchedOptions
from rlhub.core.wording import listed
from rlhub.errors import DataWarning, UsageError, check_type, did_you_mean, unknown_choice

T = TypeVar("T")
R = TypeVar("R")

_ALWAYS_KEPT = (REWARD, TERMINATED, TRUNCATED)


class Conversion:
    """One conversion's options, and the record of what was learnt, guessed and skipped along the way.

    rlhub makes one, and hands it to a format's `read`.

    Args:
        options: The options of `load_dataset` that were given, with `format_options` among them.
        about: What the registry already knows about the data.

    Example:
        >>> from rlhub.plugin import Conversion
        >>> conversion = Conversion({"keys": ["observation.state"]})
        >>> conversion.wants(("observation", "state")), conversion.wants(("observation", "camera"))
        (True, False)
    """

    def __init__(self, options: Mapping[str, Any] | None = None, about: Description | None = None) -> None:
        check_type("options", options, Mapping | None, "a dict")
        check_type("about", about, Description | None, "a DatasetSpec")
        self.options = WatchedOptions(options or {})
        self._kept = None if (names := self.options.get("keys")) is None else set(names)
        self.about = about or Description()
        self.is_registered = isinstance(about, DatasetSpec)
        """Whether the source is a registry entry, whose layout is then known."""
        self.scratch: Path | None = None
        """Where nameless temporary files may go: beside the store, and not on the system's temporary disk."""
        self.file_is_episode = False
        """Whether a file that marks no episode's end is known to be one episode, as in a folder of many."""
        self.notes: list[str] = []
        self.skipped: list[str] = []
        self._bad_episodes = BadEpisodes(self.skipped, skips=bool(self.options.get("skip_bad_episodes")))
        self.cuts = 0
        """How often an episode was cut where a next observation is not the following one."""
        self.expected_steps: int | None = None
        """How many steps the source says that it has. With it, a disk that is too small is found early."""
        self.expected_episodes: int | None = None
        """How many episodes, for a source that does not count its steps."""
        self.parts: tuple[int, int] | None = None
        """Of the items first given to `parallel`, the number of the one being converted, and how many there are."""
        self.source_frames = SourceFrames()
        """What frames take in the source's own encoding. It tells the user what each choice of `images` costs."""

    def note(self, text: str) -> None:
        """Record a guess or a repair in the manifest."""
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str) -> None:
        """Record a note in the manifest, and give it to the user once as a `DataWarning`."""
        if text not in self.notes and not self._bad_episodes.is_failing:
            self.note(text)
            warnings.warn(text, DataWarning, stacklevel=2)

    def describe(self, **facts: Any) -> None:
        """Record what the source says about itself, by the field names of `Description`. None changes nothing.

        The names are `description`, `license` (or `licence`), `citation`, `environment`, `reference_scores`,
        `observation_space`, `action_space` and `fps`.
        """
        stated = {name: value for name, value in facts.items() if value is not None}
        for name in facts.keys() - {"license", *vars(self.about)}:
            raise unknown_choice("fact", name, ["license", *Description.__annotations__])
        if "license" in stated:
            stated["licence"] = stated.pop("license")
        self.about = replace(self.about, **stated)

    def inherit(self, about: Mapping[str, Any]) -> None:
        """Take over what a manifest says about the same data."""
        self.describe(**vars(Description.from_json(about)))
        for text in about.get("notes", ()):
            self.note(text)
        self.skipped += about.get("skipped_episodes", ())

    def wants(self, key: Key) -> bool:
        """Whether a field, such as `("observation", "wrist")`, will be kept. If not, it need not be read."""
        return self._kept is None or key in _ALWAYS_KEPT or not self._kept.isdisjoint(names_of(key))

    def check_keys(self, fields: Collection[Key]) -> None:
        """Check `keys=` against all fields. A converter that reads only the wanted ones calls this first."""
        if "keys" not in self.options:
            return
        known, covered = listed(map(dotted, fields), 60), keys_by_name(fields)
        for name in self.options["keys"]:
            if name not in covered:
                hint = did_you_mean(name, map(dotted, fields))
                raise UsageError(f"keys names {name!r}, which the data lacks.{hint} It has: {known}.")
        if not any(self.wants(key) for key in fields if key[:1] == OBSERVATION):
            raise UsageError(f"keys must keep at least one observation field. The data has: {known}.")

    @property
    def is_limited(self) -> bool:
        """Whether only the first episodes are wanted, so that nothing may be fetched ahead of them."""
        return "max_steps" in self.options or "max_episodes" in self.options

    def parallel(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """`map` on a few threads, for fetching or decoding shards ahead of the writer.

        Where only the first episodes are wanted, nothing runs ahead, so no needless shard is fetched.
        """
        results = map(work, items) if self.is_limited else ordered_map(work, items, ahead=min(4, cores()))
        return self._counting(results, len(items)) if isinstance(items, Sized) and not self.parts else results

    def _counting(self, results: Iterator[R], count: int) -> Iterator[R]:
        try:
            for number, result in enumerate(results, 1):
                self.parts = number, count
                yield result
        finally:
            self.parts = count, count

    @contextmanager
    def episode(self, name: str, *, may_skip: bool = True) -> Iterator[None]:
        """Name the episode in any `FormatError` raised inside, or skip it if the user asked for that."""
        with self._bad_episodes.catching(name, may_skip=may_skip):
            yield


def bad_episodes_of(conversion: Conversion) -> BadEpisodes:
    """For the writer, and not for plug-ins."""
    return conversion._bad_episodes  # noqa: SLF001


@dataclass(frozen=True, kw_only=True)
class Format:
    """A converter: files in, episodes out. It never touches the cache, the network or torch.

    Example:
        >>> import json
        >>> from rlhub.plugin import Episode, Format
        >>> def read(source, conversion):
        ...     for name in source.names():
        ...         yield Episode(**json.loads(source.path(name).read_bytes()))
        >>> plain = Format(name="plain", version=1, detect=lambda source: source.has("episode-0.json"), read=read)
    """

    name: str
    version: int
    """Raise it when the same files come to give other values: cached stores are then rebuilt."""
    detect: Callable[[Source], bool]
    read: Callable[[Source, Conversion], Iterator[Episode | Block]]
    options: tuple[str, ...] = ()
    """What it understands of `split`, `map` and the names in `format_options`."""
    priority: int = 0
    """Detection tries higher ones first. A loose format, which would also take other formats' files, goes below 0."""

    def __post_init__(self) -> None:
        check_fields(self, name=TEXT, version=NUMBER, detect=FUNCTION, read=FUNCTION, options=TEXTS, priority=NUMBER)
