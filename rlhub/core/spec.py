"""What a registry says about a dataset: plain data, with no I/O."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from rlhub.core.aliases import with_alias
from rlhub.core.field_types import DICT, FUNCTION, NUMBER, TEXT, TEXTS, check_fields, of_type, several
from rlhub.core.spaces import Space

PASSIVE_WRAPPERS = (
    "Autoreset",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
)
"""Gymnasium's wrappers that change nothing that an agent sees."""


@dataclass(frozen=True)
class Origin:
    """One place that serves a whole dataset. A size or a digest belongs to a URL, never to an id.

    Example:
        >>> from rlhub.plugin import Origin
        >>> folder = Origin("https://example.org/reach/", files=(Origin("part-0.npz", size=2048),))
        >>> [file.url for file in folder.files]
        ['part-0.npz']
    """

    url: str
    """A file, or a folder if it ends in a slash."""
    size: int | None = field(default=None, kw_only=True)
    sha256: str | None = field(default=None, kw_only=True)
    files: tuple["Origin", ...] = field(default=(), kw_only=True)
    """The known files of a folder, with URLs relative to it."""
    commit: str | None = field(default=None, kw_only=True)
    """On the Hub, the commit to read, whatever the URL's branch has moved to."""

    def __post_init__(self) -> None:
        check_fields(self, url=TEXT, size=NUMBER, sha256=TEXT, files=_ORIGINS, commit=TEXT)


_ORIGINS = several(Origin, "Origins")


@dataclass(frozen=True, kw_only=True)
class Environment:
    """The simulator that the data came from. It names a registered environment, never code to import.

    Example:
        >>> from rlhub.plugin import Environment
        >>> Environment(id="Pendulum-v1", kwargs={"g": 9.81}, max_episode_steps=200).library
        'gymnasium'
    """

    id: str
    library: str = "gymnasium"
    """`gymnasium`, `procgen`, or the name of a package that rlhub cannot drive."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    splits: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Further keyword arguments for each of `train`, `validation` and `test`."""
    wrappers: tuple[str, ...] = ()
    """The names of wrappers that changed what the agent saw."""
    stand_in_for: str | None = None
    """The original simulator, where `id` is only a newer relative of it."""


D4RL_TASK = re.compile(
    r"((door|hammer|pen|relocate)-(human(-longhorizon)?|cloned|expert)"
    r"|antmaze-(eval-)?(umaze|medium|large)(-play|-diverse)?"
    r"|maze2d-(open|(eval-)?(umaze|medium|large))(-dense)?)-v[0-2]"
)
"""The ids of D4RL that have a simulator of rlhub's own."""
OLD_D4RL = "the d4rl package on the old gym"


def d4rl_environment(name: str, max_episode_steps: int | None) -> Environment:
    """Any of D4RL's tasks but locomotion, which Gymnasium has."""
    if not D4RL_TASK.fullmatch(name):
        return Environment(id=name, library=OLD_D4RL, max_episode_steps=max_episode_steps)
    original = f"{name} on mujoco_py"
    return Environment(id=name, library="d4rl", max_episode_steps=max_episode_steps, stand_in_for=original)


PUSHT = Environment(id="gym_pusht/PushT-v0", library="pusht", max_episode_steps=300)
PUSHT_DATASETS = ("diffusion_policy/pusht", "lerobot/pusht", "lerobot/pusht_image", "lerobot/pusht_keypoints")


def procgen_environment(game: str, *, only_level: int | None = None) -> Environment:
    """A Procgen game in easy mode, with the levels that Gen-DGRL trains, validates and tests on."""
    train = (0, 200) if only_level is None else (only_level, 1)
    levels = {"train": train, "validation": (200, 50), "test": (250, 0)}
    return Environment(
        id=f"{game.capitalize()}Easy-v0",
        library="procgen",
        splits={split: {"start_level": start, "num_levels": count} for split, (start, count) in levels.items()},
        stand_in_for="procgen 0.10.7",
    )


def atari_environment(name: str) -> Environment:
    """A game such as `PongNoFrameskip-v0`, with Dopamine's preprocessing and its limit of 108,000 frames."""
    return Environment(id=name, library="atari", max_episode_steps=27_000, stand_in_for="atari-py")


def control_environment(name: str, *, action_repeat: int = 1, **settings: Any) -> Environment:
    """A task of the DeepMind Control Suite, whose episodes have 1,000 steps of the simulator."""
    return Environment(
        id=name,
        library="dm_control",
        kwargs={"action_repeat": action_repeat, **settings},
        max_episode_steps=1000 // action_repeat,
        stand_in_for="dm_control on MuJoCo 2",
    )


def exorl_environment(task: str) -> Environment:
    return control_environment(task, flat=True, old_capsules=True)


@dataclass(frozen=True, kw_only=True)
class Description:
    """What is known about a dataset besides its values."""

    description: str | None = None
    licence: str | None = None
    citation: str | None = None
    environment: Environment | None = None
    reference_scores: tuple[float, float] | None = None
    """The returns that normalise to 0 and to 100."""
    observation_space: Space | None = None
    action_space: Space | None = None
    fps: float | None = None
    """How many steps were recorded each second."""

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name in Description.__annotations__}

    @staticmethod
    def from_json(given: Mapping[str, Any]) -> "Description":
        values: dict[str, Any] = {name: given.get(name) for name in Description.__annotations__}
        values["environment"] = values["environment"] and Environment(**values["environment"])
        return Description(**values)


_ENVIRONMENT, _SCORES = of_type(Environment, "an Environment"), several(Real, "two numbers")
_SPACE = of_type(Mapping, "a space as a manifest has it, which is a dict")


@with_alias("license", of="licence")
@dataclass(frozen=True, kw_only=True)
class DatasetSpec(Description):
    """A registry entry: an id, where its files are, their format, and what is known about the data.

    `license` and `licence` are two names for one field.

    Example:
        >>> from rlhub.plugin import DatasetSpec, Origin
        >>> origin = Origin("https://example.org/reach.hdf5")
        >>> spec = DatasetSpec(id="reach-v0", family="lab", format="d4rl", origins=(origin,), license="MIT")
        >>> spec.urls, spec.license
        (['https://example.org/reach.hdf5'], 'MIT')
    """

    id: str
    family: str
    format: str
    origins: tuple[Origin, ...] = ()
    """In fallback order. A dataset that its converter makes has none."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """What the converter needs to know about this dataset."""
    revision: str = "1"
    """Changes whenever the entry comes to mean other data. On the Hub it is the branch, tag or commit."""
    aliases: tuple[str, ...] = ()
    steps: int | None = None
    episodes: int | None = None
    disk_bytes: int | None = None
    """About how large the store is."""
    disk_bytes_by_images: Mapping[str, int] = field(default_factory=dict)
    """The same for `compressed` and for `video`, where that is known."""
    has_final_observations: bool = True
    episode_facts: tuple[str, ...] = ()
    """The names of the integers in the episode metadata. Synthetic data in this entry's schema has them too."""
    derived_from: str | None = None
    """An id of the family whose episodes the converter gets in place of files, so that both share one download."""
    withdrawn: str | None = None
    """Why it can no longer be fetched, and what to use in its place."""
    if TYPE_CHECKING:  # So that type checkers know the alias.
        license: str | None = None

    def __post_init__(self) -> None:
        check_fields(self, id=TEXT, family=TEXT, format=TEXT, origins=_ORIGINS, options=DICT, aliases=TEXTS)
        check_fields(self, steps=NUMBER, episodes=NUMBER, disk_bytes=NUMBER, episode_facts=TEXTS)
        check_fields(self, disk_bytes_by_images=DICT)
        check_fields(
            self, environment=_ENVIRONMENT, reference_scores=_SCORES, observation_space=_SPACE, action_space=_SPACE
        )
        if self.environment:  # It does not check itself, since a store has to open with whatever its source said.
            check_fields(self.environment, id=TEXT, library=TEXT, kwargs=DICT, splits=DICT, wrappers=TEXTS)

    @property
    def urls(self) -> list[str]:
        return [origin.url for origin in self.origins]

    def at(self, revision: str) -> "DatasetSpec":
        """This entry at another revision. Only the Hub still serves those; the cache may hold others."""
        if revision == self.revision:
            return self
        current, pinned = (f"/resolve/{name.replace('/', '%2F')}/" for name in (self.revision, revision))
        origins = tuple(Origin(url.replace(current, pinned)) for url in self.urls if current in url)
        gone = f"the registry has revision {self.revision}, and revision {revision} is not in the cache"
        return replace(self, revision=revision, origins=origins, withdrawn=None if origins else gone)


@dataclass(frozen=True, kw_only=True)
class Family:
    """A group of ids that a plug-in adds to the registry.

    Example:
        >>> from rlhub.plugin import DatasetSpec, Family
        >>> family = Family(name="lab", specs=lambda: [DatasetSpec(id="reach-v0", family="lab", format="d4rl")])
        >>> [spec.id for spec in family.specs()]
        ['reach-v0']
    """

    name: str
    specs: Callable[[], Iterable[DatasetSpec]]
    guess: Callable[[str, bool], DatasetSpec | None] | None = None
    """For open catalogues: the entry of an unlisted id, given whether the user named this family."""

    def __post_init__(self) -> None:
        check_fields(self, name=TEXT, specs=FUNCTION, guess=FUNCTION)
