"""The examples in the docstrings run, and the names that users start from all have one."""

import doctest
import importlib
import inspect
import shutil
from pathlib import Path

import pytest

import rlhub

ROOT = Path(rlhub.__file__).parent
MODULES = [
    ".".join(["rlhub", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")
    for path in sorted(ROOT.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_run(name, cache, built_in, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhub.training.registry._REGISTERED", {})
    shutil.copytree(built_in, cache)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    examples = [test for test in doctest.DocTestFinder().find(importlib.import_module(name), globs={}) if test.examples]
    assert examples
    for number, test in enumerate(examples):
        (folder := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(folder)
        assert not runner.run(test).failed, test.name


def test_every_function_and_class_of_the_top_level_has_an_example():
    members = {name: getattr(rlhub, name) for name in rlhub.__all__}
    own = {name: member for name, member in members.items() if not inspect.ismodule(member) and name != "RlhubError"}
    assert [name for name, member in own.items() if ">>> " not in (member.__doc__ or "")] == []
