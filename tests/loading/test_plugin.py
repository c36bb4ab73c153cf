"""The example plug-in, found through its own packaging metadata, in processes that have it on their path."""

import ast
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest

import rlhub

from support.processes import output_of, run_python

ROOT = Path(__file__).parents[2]
PLUGIN = ROOT / "examples" / "plugin"
WALKS = PLUGIN / "mirror" / "example.org" / "corridor" / "walks-v0.txt"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the plug-in's wheel unpacked into it, which is all that installing does."""
    work = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(PLUGIN, work / "source")
    build = "import sys; from setuptools import build_meta; build_meta.build_wheel(sys.argv[1])"
    output_of("-c", build, work, cwd=source)
    with zipfile.ZipFile(next(work.glob("*.whl"))) as wheel:
        wheel.extractall(work / "site")
    return work / "site"


def run(site, *arguments):
    paths = [str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(paths), "RLHUB_MIRROR": str(PLUGIN / "mirror")}
    return run_python("-m", "rlhub", *arguments, cwd=ROOT, variables=variables)


def test_the_id_is_listed_only_with_the_plugin(site):
    listed_ids = [spec["id"] for spec in json.loads(run(site, "list", "corridor-*", "--json").stdout)]
    assert listed_ids == ["corridor-walks-v0"]
    assert rlhub.list_datasets("corridor-*") == []


@pytest.mark.parametrize("source", ["corridor-walks-v0", WALKS], ids=["id", "file"])
def test_the_id_and_a_file_give_the_same_steps(site, tmp_path, source):
    result = run(site, "convert", source, tmp_path / "store")
    assert result.returncode == 0, result.stderr
    dataset = rlhub.load_dataset(tmp_path / "store")
    assert dataset.manifest["provenance"]["converter"] == {"name": "corridor", "version": 1}
    assert dataset.episodes["length"].tolist() == [3, 6, 4]
    assert dataset.episodes["return"].tolist() == [1, 1, 0]
    assert dataset.episode(2)["next", "observation"][:, 0].tolist() == [1, 0, 1, 0]


def test_its_errors_name_the_file_and_the_line(site, tmp_path):
    (tmp_path / "bad.txt").write_text("corridor-walks 1\n0 R goal\n0 X goal\n")
    result = run(site, "convert", tmp_path / "bad.txt", tmp_path / "store")
    assert result.returncode != 0
    assert "bad.txt, read as corridor: line 3" in result.stderr


def test_it_imports_only_the_public_modules():
    nodes = list(ast.walk(ast.parse((PLUGIN / "rlhub_corridor.py").read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name for name in modules if name.startswith("rlhub")} == {"rlhub.errors", "rlhub.plugin"}
