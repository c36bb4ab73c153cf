import json

from support.processes import run_python
from support.procgen import BIGFISH


def test_with_a_broken_torch_the_commands_run_and_doctor_names_the_clash(tmp_path, rlhub_fake):
    site = tmp_path / "site"
    (site / "torch-1.0.dist-info").mkdir(parents=True)
    (site / "torch-1.0.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 1.0\n")
    (site / "torch.py").write_text("raise OSError('libtorch.so: undefined symbol')")

    def run(*words):
        return run_python("-m", "rlhub", *words, variables={"PYTHONPATH": str(site)})

    assert "bigfish-1M_E" in run("list", "bigfish").stdout
    assert run("download", "pendulum-mixed", "--max-episodes", "1").returncode == 0
    assert run("check", rlhub_fake("hopper-medium-v2").path).stdout.startswith("OK")
    result = run("doctor")
    assert result.returncode == 1
    assert "import torch fails: OSError: libtorch.so: undefined symbol" in result.stdout
    assert "rlhub needs torch>=" in result.stdout
    assert "free space" in result.stdout


def test_doctor_reports_the_cache_and_probes_only_on_request(cli, mirror, cache, monkeypatch):
    monkeypatch.setattr("rlhub.cli.installation._COMPILED", {})
    mirror.add(BIGFISH, b"archive")
    facts = json.loads(cli("doctor", "--json").stdout)
    assert (facts["cache"]["path"], facts["problems"], mirror.seen) == (str(cache), [], [])
    assert {"name": "pyarrow", "extra": "arrow"}.items() <= next(p for p in facts["packages"] if p["extra"]).items()
    probed = json.loads(cli("doctor", "--probe", "b*-1M_E", "--json", fails=True).stdout)["probed"]
    assert {entry["id"]: entry["ok"] for entry in probed} == {"bigfish-1M_E": True, "bossfight-1M_E": False}
    assert set(probed[1]["urls"].values()) == {"HTTP 404"}
