"""What a policy sees and does: the data's leaves in the form that networks need. A run folder keeps it as JSON."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rlhub.core import spaces
from rlhub.core.episode import ACTION, INFO_INPUTS
from rlhub.core.progress import logger
from rlhub.core.spaces import Space
from rlhub.core.trees import Key
from rlhub.core.wording import listed
from rlhub.dataset.alignment import aligned, check_frame_rates, leaf_spaces_of
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.errors import UsageError
from rlhub.training.config import Config
from rlhub.training.features import observations_of, warn_of_left_out, warn_of_new_labels
from rlhub.training.tensor_spec import InfoSpec, TensorSpec, action_spec, category_of, holds, infos_of

DISCRETE_SPACES = ("Discrete", "MultiDiscrete", "MultiBinary")


@dataclass(frozen=True, kw_only=True)
class ObsActionSpec:
    """The shapes and kinds of what a policy sees and does."""

    observations: tuple[TensorSpec, ...]
    actions: tuple[TensorSpec, ...]
    observation_space: Space
    action_space: Space
    environment: Mapping[str, Any] | None
    reference_scores: tuple[float, float] | None
    frame_stack: int = 1
    fps: float | None = None
    infos: tuple[InfoSpec, ...] = ()
    """The fields of `info_inputs`."""

    @property
    def is_discrete(self) -> bool:
        """True for multi-discrete actions too."""
        return self.actions[0].kind == "category"

    @property
    def is_multi_discrete(self) -> bool:
        return isinstance(self.actions[0].count, tuple)

    @property
    def has_frames(self) -> bool:
        return any(leaf.kind == "image" for leaf in self.observations)

    @property
    def observation_size(self) -> int:
        """How many numbers a scaled observation has, with its `info_inputs` and its whole frame stack."""
        return self.frame_stack * sum(leaf.size for leaf in (*self.observations, *self.infos))

    @property
    def action_size(self) -> int:
        """How many numbers a continuous action has, or how many choices there are, over all dimensions."""
        return sum(leaf.size for leaf in self.actions)


def double_keys(spec: ObsActionSpec) -> set[Key]:
    """The fields that a cast to float32 would spoil."""
    return {leaf.key for leaf in (*spec.observations, *spec.infos, *spec.actions) if leaf.is_double}


def spec_from_json(saved: Mapping[str, Any], config: Config) -> ObsActionSpec:
    def restored(leaf: dict[str, Any]) -> TensorSpec:
        values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in leaf.items()}
        return (InfoSpec if values["key"][:1] == INFO_INPUTS else TensorSpec)(**values)

    leaves = {name: tuple(map(restored, saved[name])) for name in ("observations", "actions")}
    leaves["infos"] = tuple(map(restored, saved.get("infos", ())))
    return ObsActionSpec(**{**saved, **leaves, "frame_stack": config.frame_stack})


def has_discrete_actions(dataset: Dataset) -> bool:
    space = view_behind(dataset).about["action_space"]
    if space is None:
        raise UsageError("The dataset has no actions, so no policy can be learnt from it. Load it with its actions.")
    return space["type"] in DISCRETE_SPACES


def actions_of(dataset: Dataset) -> tuple[TensorSpec, ...]:
    view = view_behind(dataset)
    leaves = spaces.leaf_spaces(view.about["action_space"], ACTION)
    if has_discrete_actions(dataset):
        return (category_of(ACTION, leaves[ACTION]),)
    return tuple(action_spec(view, key, leaf) for key, leaf in sorted(leaves.items()))


def spec_of(dataset: Dataset, config: Config, like: ObsActionSpec | None = None) -> ObsActionSpec:
    """With `like`, text has the categories of that one. Text reaches networks through `BatchRecipe` or `encoded`."""
    view = view_behind(dataset)
    about = view.about
    if not len(dataset):
        raise UsageError("The dataset is empty: its view selects no episode. Check the selection.")
    observations = observations_of(view, config, like.observations if like else None)
    if like is None and not observations:
        warn_of_left_out(observations, view, config)
        raise UsageError("The observations are all text or bytes, and networks need numbers, categories or frames.")
    actions, space = actions_of(dataset), about["action_space"]
    assert space is not None  # actions_of refuses data without actions.
    return ObsActionSpec(
        observations=tuple(observations),
        actions=actions,
        frame_stack=config.frame_stack,
        observation_space=about["observation_space"],
        action_space=space,
        environment=about["environment"],
        reference_scores=about["reference_scores"],
        fps=about.get("fps"),
        infos=infos_of(dataset, config),
    )


def warn_of_new_words(spec: ObsActionSpec, infos: Iterable[InfoSpec], subject: str) -> None:
    for leaf, own in zip(spec.infos, infos, strict=True):
        if unknown := listed(map(repr, leaf.unknown(own.words))):
            logger.warning("The %s of %s has %s, which the training data lacks.", leaf.name, subject, unknown)


def named_like(spec: ObsActionSpec, dataset: Dataset, subject: str, other: str) -> Dataset:
    """The dataset with the order of dimensions and the numbers for categories of `spec`, which is that of `other`."""
    view = view_behind(dataset)
    check_frame_rates(view.about.get("fps"), spec.fps, subject, other)
    wanted = leaf_spaces_of({"observation_space": spec.observation_space, "action_space": spec.action_space})
    return Dataset(aligned(view, wanted, subject, other))


def fitted_to(spec: ObsActionSpec, dataset: Dataset, config: Config, subject: str, other: str) -> Dataset:
    """The dataset as networks that were made for `spec` read it. It is an error if they cannot."""
    dataset = named_like(spec, dataset, subject, other)
    own = spec_of(dataset, config, spec)
    for kind in ("observation", "action"):
        theirs, ours = getattr(spec, f"{kind}_space"), getattr(own, f"{kind}_space")
        if new := [label for label in ours.get("labels", ()) if label not in theirs.get("labels", ())]:
            raise UsageError(
                f"The {kind}s of {subject} include {listed(new)}, and those of {other} are only "
                f"{listed(theirs['labels'])}. Train on data that has them all, as rlhub.concat gives."
            )
        leaves = {leaf.key: leaf for leaf in getattr(own, f"{kind}s")}
        fits = all(leaf.key in leaves and holds(leaf, leaves[leaf.key]) for leaf in getattr(spec, f"{kind}s"))
        if not fits or len(leaves) != len(getattr(spec, f"{kind}s")):
            raise UsageError(
                f"The {kind}s of {subject} are {spaces.summary(ours)}, and those of {other} are "
                f"{spaces.summary(theirs)}. Load both in the same way."
            )
    warn_of_new_labels(spec.observations, view_behind(dataset), subject)
    return dataset
