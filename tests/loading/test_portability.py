"""What macOS and Windows need, as far as Linux can show it."""

import sys
from pathlib import PureWindowsPath

import pytest

import rlhub

from support.processes import output_of
from support.procgen import ID


def test_paths_with_spaces_and_accents(host, cli, tmp_path, monkeypatch):
    folder = tmp_path / "Mes données 日本"
    monkeypatch.setenv("RLHUB_HOME", str(folder / "le cache"))
    cli("download", ID, "--mirror-to", folder / "le miroir")
    monkeypatch.setenv("RLHUB_MIRROR", (folder / "le miroir").as_uri())
    cli("lock", ID, "--refresh", "--out", folder / "é.lock")
    cli("export", ID, folder / "à partager.zarr", "--lock", folder / "é.lock")
    tiny = ("--steps", 1, "--batch-size", 2, "--eval-episodes", 0)
    cli("train", folder / "à partager.zarr", "--algo", "bc", "--out", folder / "première", *tiny)
    cli("report", folder / "première", "-o", folder / "é.html")
    assert "première" in (folder / "é.html").read_text("utf-8")


WITHOUT_POSIX = """
import mmap, os, signal, sys, filelock, numpy, platformdirs
for name in "fork posix_fadvise posix_fallocate sched_getaffinity getuid geteuid killpg pread pwrite".split():
    delattr(os, name)
for name in [name for name in dir(mmap) if name.startswith("MADV_")]:
    delattr(mmap, name)
sys.modules["resource"] = None
from rlhub.cli import main
for words in sys.argv[1:]:
    main(words.split("|"), standalone_mode=False)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="removes calls that only Linux has")
def test_the_data_path_needs_no_call_that_windows_lacks(host, tmp_path):
    (tmp_path / "log.csv").write_text("obs,action,reward,done\n" + "0.5,1,1,0\n1.5,0,1,1\n" * 2)
    commands = (
        f"download|{ID}",
        f"verify|{ID}",
        f"check|{tmp_path / 'log.csv'}",
        f"record|CartPole-v1|{tmp_path / 'r'}",
    )
    assert "OK" in output_of("-c", WITHOUT_POSIX, *commands)


def test_ids_keep_forward_slashes_and_cache_folders_are_valid_on_windows():
    request = rlhub.loading.request.resolve("mujoco/hopper/expert-v0", {})
    assert request.name == "mujoco/hopper/expert-v0"
    assert all("/hopper/expert-v0/" in url and "\\" not in url for url in request.spec.urls)
    assert len(PureWindowsPath(request.folder.name).parts) == 1
