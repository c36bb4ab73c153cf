"""What was stored with a release opens in every later one, and a program written against it keeps working."""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path

import click
import numpy as np
import pytest

import rlhub
import rlhub.plugin
from rlhub import algorithms
from rlhub.cli import main
from rlhub.store.manifest import FORMAT_VERSION
from rlhub.training.config import Schedule, names_of
from rlhub.training.registry import built_in

from support.released import FLAT_FRAMES, FRAMES, LOCKED, OBSERVATIONS, RUN_SETTINGS, episodes, mirror_file
from support.stored import assert_same_data, assert_steps
from support.video import frame_numbers

RELEASED = Path(__file__).parent / "released"
SURFACE = RELEASED / "public.txt"
RESULTS = (rlhub.Evaluation, rlhub.Finding, rlhub.Policy, rlhub.Run, rlhub.Sweep)
RESULTS += (rlhub.Estimate, rlhub.OffPolicyResult, rlhub.Ranking)
"""What users get, and never make. Their members are listed under the class's bare name."""
GIVEN = (rlhub.Dataset, algorithms.Batch, algorithms.Noise, algorithms.ObsActionSpec, algorithms.PolicyInput)
"""The same, among the names that a module exports."""
BASES = (algorithms.Actor, algorithms.Algorithm, algorithms.Config, rlhub.samplers.Sampler)
"""Their members are listed once, and not again for each subclass."""
LENT_TO_ALGORITHMS = (rlhub.Dataset, algorithms.Goals, algorithms.Offsets, algorithms.Slices, algorithms.UsageError)
"""Their members are listed where they are at home."""


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED / "1", tmp_path / "released")


def test_stores_and_exports_open_whole(released, tmp_path, cli):
    expected = rlhub.from_episodes(episodes(), tmp_path / "expected")
    for name in ("store", "export.zarr"):
        assert_same_data(rlhub.load_dataset(released / name), expected)
    assert_steps(rlhub.load_dataset(released / "store"), next_reward=[0.5, 2, 0.5, 2], next_valid=[1, 1, 1, 0])
    assert_steps(rlhub.load_dataset(released / "compressed"), observation=FRAMES)
    cli("verify", released / "store")


def test_the_encodings_of_version_2_open_whole(cli):
    assert {path.name for path in RELEASED.glob("[0-9]*")} == set(map(str, range(1, FORMAT_VERSION + 1)))
    dataset = rlhub.load_dataset(RELEASED / "2" / "video")
    assert frame_numbers(dataset[:]["observation", "images", "top"]) == [0, 1, 2, 3, 4, 100, 101, 102]
    cli("verify", RELEASED / "2" / "video")
    packed = rlhub.load_dataset(RELEASED / "2" / "compressed")
    assert "pixel-lz" in {leaf["encoding"] for leaf in packed.manifest["leaves"]}
    assert_steps(packed, observation=FLAT_FRAMES)


def test_a_killed_recording_opens_and_its_run_acts_and_resumes(released):
    recording = rlhub.load_dataset(released / "recording")
    assert_steps(recording, action=[[0.5]] * 3, next_truncated=[0, 0, 1])
    actions = json.loads((released / "actions.json").read_text())
    np.testing.assert_allclose(rlhub.load_policy(released / "run")(OBSERVATIONS), actions, rtol=1e-4, atol=1e-6)
    assert (
        rlhub.train(recording, "iql", out=released / "run", steps=2, resume=True, **RUN_SETTINGS).summary["steps"] == 2
    )


def test_a_lock_file_still_names_its_data(released, tmp_path, monkeypatch):
    mirror_file(tmp_path / "mirror")
    monkeypatch.setenv("RLHUB_MIRROR", str(tmp_path / "mirror"))
    assert_steps(rlhub.load_dataset(LOCKED, lock=released / "rlhub.lock"), next_reward=[1, 2])


def parameters(name, function):
    """A line for each parameter, so that adding one changes no other line."""
    yield name
    for position, given in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        place = {given.KEYWORD_ONLY: "keyword", given.VAR_KEYWORD: "keywords"}.get(given.kind, f"position {position}")
        is_plain = isinstance(given.default, str | int | float | tuple | None)
        yield f"{name}({given.name}{f'={given.default!r}' * is_plain}) {place}"


def members(name, value):
    if inspect.ismodule(value):
        own = [n for n, item in vars(value).items() if getattr(item, "__module__", "") == value.__name__]
        for member in (n for n in getattr(value, "__all__", own) if not n.startswith("_")):
            item = getattr(value, member)
            if (value is algorithms and item in LENT_TO_ALGORITHMS) or (value is rlhub and item in RESULTS):
                yield f"{name}.{member}"
            elif value is not rlhub.errors or inspect.isclass(item):
                yield from members(f"{name}.{member}", item)
    elif inspect.isclass(value):
        is_made_by_users = not issubclass(value, BaseException) and value not in (*GIVEN, *RESULTS)
        yield from parameters(name, value) if is_made_by_users else [name]
        names = {n for kind in value.__mro__ if kind.__module__.startswith("rlhub") for n in vars(kind)}
        names |= {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        names -= {n for base in value.__mro__[1:] if base in BASES for n in vars(base)}
        for member in sorted(n for n in names if not n.startswith("_")):
            item = getattr(value, member, None)
            yield from parameters(f"{name}.{member}", item) if inspect.isfunction(item) else [f"{name}.{member}"]
    else:
        yield from parameters(name, value) if inspect.isfunction(value) else [name]


def flags(name, command):
    yield name
    for given in command.params:
        if isinstance(given, click.Option):
            yield from (f"{name} {flag}" for flag in (*given.opts, *given.secondary_opts))
        else:
            yield f"{name} {given.name.upper()}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def surface():
    yield from (f"setting {name}" for name in names_of(Schedule))
    for entry in built_in().values():
        yield from (f"setting {entry.name} {name}" for form in entry.forms for name in names_of(form.Config))
    yield from members("rlhub", rlhub)
    yield from members("rlhub.plugin", rlhub.plugin)
    for kind in RESULTS:
        yield from members(kind.__name__, kind)
    yield from flags("$ rlhub", main)


def test_the_public_surface_is_the_listed_one():
    listed, found = set(SURFACE.read_text().splitlines()), set(surface())
    assert not listed - found, "These were released, and must keep working."
    assert not found - listed, f"Add these to {SURFACE}, if they are meant to be public for good."
