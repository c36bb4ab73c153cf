"""Starting from another run's networks, and from the scaling that they learnt with."""

from dataclasses import replace

import numpy as np

from rlhub.core.progress import logger
from rlhub.core.trees import dotted
from rlhub.core.wording import listed
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.stats import column_statistics
from rlhub.errors import UsageError
from rlhub.training.algorithm import Algorithm, target_pairs
from rlhub.training.config import Config, ValueConfig
from rlhub.training.info_inputs import fields_in
from rlhub.training.io_spec import ObsActionSpec, fitted_to, spec_from_json, spec_of
from rlhub.training.preprocess import RewardScaling
from rlhub.training.saved_policy import SavedRun, reward_scaling_of
from rlhub.training.tensor_spec import InfoSpec, as_filled_in, infos_of

OF_OBSERVATIONS = ("pixel_scale", "normalize_observations", "frame_stack", "crop")
"""The settings that decide what networks are shown of an observation."""
_OF_REWARDS = ("reward_scale", "reward_shift", "return_range")


def inherited_spec(start: SavedRun, dataset: Dataset, config: Config) -> ObsActionSpec:
    """The earlier run's scaling, with this dataset's environment if it names one."""
    settings = {"crop": Config.crop} | start.description["settings"]
    for name in (name for name in OF_OBSERVATIONS if settings[name] != getattr(config, name)):
        raise UsageError(f"The networks of {start.label} learnt with {name}={settings[name]}. Leave that setting out.")
    began = tuple(settings.get("info_inputs", ()))
    if list(fields_in(began).items()) != list(fields_in(config.info_inputs).items()):
        raise UsageError(f"The networks of {start.label} learnt with info_inputs={began}. Leave that setting out.")
    spec, about = spec_from_json(start.description["task"], config), view_behind(dataset).about
    view = view_behind(fitted_to(spec, dataset, config, "the dataset", f"the run {start.label}"))
    pairs = zip(spec.infos, infos_of(dataset, config), strict=True)
    spec = replace(spec, infos=tuple(_extended(before, now, start.label) for before, now in pairs))
    spec = _imputing(spec, start, Dataset(view), config)
    clipped = [leaf for leaf in (*spec.observations, *spec.infos) if leaf.limit]
    for leaf in [*clipped, *(() if spec.is_discrete else spec.actions)]:
        stats, center = column_statistics(as_filled_in(view, leaf), leaf.key), np.array(leaf.center, np.float64)
        reach = np.maximum(*(np.abs(stats[end].ravel() - center) for end in ("min", "max")))
        allowed = np.multiply(leaf.scale, leaf.limit or 1)
        if (reach > 1.01 * allowed + np.where(allowed > 0, 0, 1e-6 * np.abs(center))).any():
            logger.warning(
                "The dataset's %s goes beyond the range of %s, and is clipped to it.", dotted(leaf.key), start.label
            )
    if about["environment"] is None:
        return spec
    return replace(spec, environment=about["environment"], reference_scores=about["reference_scores"])


def _imputing(spec: ObsActionSpec, start: SavedRun, dataset: Dataset, config: Config) -> ObsActionSpec:
    """A run that imputed keeps its values. Another gets this dataset's, and has no room for indicators."""
    if (began := start.description["settings"].get("impute", False)) and began != config.impute:
        raise UsageError(f"The networks of {start.label} learnt with impute={began}. Leave that setting out.")
    if not config.impute:
        return spec
    own = spec_of(dataset, config, spec)
    found = {leaf.key: leaf for leaf in (*own.observations, *own.infos)}
    for leaf in (*spec.observations, *spec.infos):
        if set(found[leaf.key].flagged) - set(leaf.flagged):
            logger.warning(
                "The dataset's %s lacks values that the data of %s had. They are filled in without an indicator.",
                *(dotted(leaf.key), start.label),
            )
    observations = tuple(
        replace(leaf, fill=leaf.fill or found[leaf.key].fill, takes_missing=bool(leaf.labels))
        for leaf in spec.observations
    )
    infos = tuple(replace(leaf, fill=leaf.fill or found[leaf.key].fill) for leaf in spec.infos)
    return replace(spec, observations=observations, infos=infos)


def _extended(before: InfoSpec, now: InfoSpec, label: str) -> InfoSpec:
    """One of a run's `info_inputs`, with the words that it will learn from the new data."""
    if (before.kind, before.shape) != (now.kind, now.shape):
        was, has = ("text" if own.kind == "text" else f"numbers of shape {own.shape}" for own in (before, now))
        raise UsageError(f"The input {now.name} is {was} in the run {label}, and {has} here. Load it as it was there.")
    return replace(before, words=tuple(sorted({*before.words, *now.words})), varies=before.varies or now.varies)


def inherited_reward_scaling(start: SavedRun, config: Config) -> RewardScaling | None:
    """The scale that its critics learnt in, unless the reward settings were changed."""
    settings = start.description["settings"]
    is_same = isinstance(config, ValueConfig) and all(
        name in settings and settings[name] == getattr(config, name) for name in _OF_REWARDS
    )
    return reward_scaling_of(start.description) if is_same else None


def load_networks(algorithm: Algorithm, start: SavedRun) -> list[str]:
    """Take every weight that has the same name there, and return the names of the networks that had any."""
    own = algorithm.state_dict()
    shared = {name: start.weights[name] for name in own if name in start.weights}
    networks = list(dict.fromkeys(name.partition(".")[0] for name in shared))
    remedy = "Leave the sizes as they were, and start from a run whose networks are of the same kind."
    if not shared:
        theirs = listed(dict.fromkeys(name.partition(".")[0] for name in start.weights))
        raise UsageError(
            f"The run {start.label} has the networks {theirs}, and this algorithm has none of those names."
        )
    for name, tensor in shared.items():
        if tensor.shape != own[name].shape:
            there, here = tuple(tensor.shape), tuple(own[name].shape)
            raise UsageError(f"{name} has the shape {there} in {start.label}, and {here} here. {remedy}")
    # A network's own lone parameter, such as a Gaussian's width, may be new. A whole layer may not.
    for name in own.keys() ^ start.weights.keys():
        if name.partition(".")[0] in networks and name.count(".") > 1:
            raise UsageError(f"Only one of {start.label} and this run has {name}. {remedy}")
    algorithm.load_state_dict(shared, strict=False)
    names = {module: name for name, module in algorithm.named_modules()}
    for target, network in target_pairs(algorithm):
        if names[target].partition(".")[0] not in networks:
            target.load_state_dict(network.state_dict())
    return networks
