"""A loaded dataset as plain arrays, for comparing with what a source's own reader gives."""

import warnings

import numpy as np
import torch
from tensordict import TensorDict

import rlhub


def load(source, **options):
    """The dataset, with its warnings left to `notes`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rlhub.errors.DataWarning)
        return rlhub.load_dataset(source, **options)


def column(dataset, *key):
    return np.asarray(dataset[:][key])


def lengths(dataset):
    return dataset.episodes["length"].tolist()


def notes(dataset):
    return " ".join(dataset.manifest["notes"])


def assert_steps(dataset, **expected):
    """Compare whole fields. `next_reward` stands for `("next", "reward")`, and is compared as one value a step."""
    steps = dataset[:]
    for name, values in expected.items():
        found = np.asarray(steps[tuple(name.split("_", 1))])
        is_scalar = name.startswith("next_") and name != "next_observation"
        np.testing.assert_array_equal(found[:, 0] if is_scalar else found, np.asarray(values), err_msg=name)


def assert_same_data(found, expected):
    """Every step and every episode fact, with its type."""
    for tables in ((found[:], expected[:]), (found.episodes, expected.episodes)):
        ours, theirs = map(leaves, tables)
        assert ours.keys() == theirs.keys()
        for name in theirs:
            pair = (side[name] if torch.is_tensor(side[name]) else side[name].tolist() for side in (ours, theirs))
            np.testing.assert_array_equal(*map(np.asarray, pair), err_msg=name, strict=True)


def leaves(tensordict):
    """Every field by its dotted name, text included."""
    found = tensordict.items(True, True, is_leaf=lambda kind: kind is not TensorDict)
    return {".".join(key) if isinstance(key, tuple) else key: values for key, values in found}


def published(cache):
    """Everything in a cache that could load as a dataset."""
    return sorted(cache.rglob("rlhub.json"))


def assert_same(stored, expected):
    """Equal in dtype and in every value. Rewards and flags may have their trailing axis."""
    stored, expected = stored.numpy(), np.asarray(expected)
    if expected.ndim == 1 and stored.shape[1:] == (1,):
        stored = stored[:, 0]
    np.testing.assert_array_equal(stored, expected, strict=True)


def flat(values):
    return values.flatten().tolist()


def listed(dataset, *key):
    """A field as a list, with one number for each reward or flag."""
    values = dataset[:][key]
    return values.squeeze(-1).tolist() if key[0] == "next" and key[1] != "observation" else values.tolist()
