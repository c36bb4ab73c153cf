import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import rlhub
from rlhub.dataset.summary import field_rows
from rlhub.errors import UsageError

from support.procgen import BIGFISH, procgen_archive, procgen_episode

USES_A_SAMPLE = """
import pytest

@pytest.mark.parametrize("copy", range(4))
def test_sample(rlhub_dataset, copy):
    assert len(rlhub_dataset("bigfish-1M_E", max_steps=5)) == 8
"""


@pytest.fixture
def bigfish(mirror):
    mirror.add(BIGFISH, procgen_archive([procgen_episode(4, seed) for seed in range(3)]))
    return mirror


def test_workers_share_one_download_and_a_warm_cache_needs_no_network(pytester, bigfish, monkeypatch):
    pytester.makepyfile(USES_A_SAMPLE)
    pytester.runpytest_subprocess("-n", "2").assert_outcomes(passed=4)
    assert len(bigfish.gets()) == 1
    monkeypatch.setenv("RLHUB_OFFLINE", "1")
    pytester.runpytest_subprocess("--rlhub-offline=fail").assert_outcomes(passed=4)


def test_a_cold_cache_offline_skips_with_the_reason_or_fails(pytester, bigfish, monkeypatch):
    pytester.makepyfile(USES_A_SAMPLE)
    monkeypatch.setenv("RLHUB_OFFLINE", "1")
    result = pytester.runpytest_subprocess("-rs")
    result.assert_outcomes(skipped=4)
    assert "RLHUB_OFFLINE" in result.stdout.str()
    pytester.runpytest_subprocess("--rlhub-offline=fail").assert_outcomes(failed=4)


def test_bad_data_is_never_skipped(rlhub_dataset, mirror):
    mirror.add(BIGFISH, b"<html>")
    with pytest.raises(rlhub.RlhubError):
        rlhub_dataset("bigfish-1M_E")


def test_unused_it_imports_nothing(pytester):
    pytester.makepyfile(
        "import sys\ndef test_it():\n    assert 'pytest_rlhub' in sys.modules and 'rlhub' not in sys.modules"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_fake_has_the_real_schema_and_says_what_it_is(rlhub_fake, rlhub_dataset, bigfish, cli):
    fake = rlhub_fake("bigfish-1M_E", episodes=3)
    assert not bigfish.seen
    real = rlhub_dataset("bigfish-1M_E")
    assert field_rows(fake._view) == field_rows(real._view)
    assert fake.episodes["final_known"].tolist() == real.episodes["final_known"].tolist()
    assert fake.manifest["provenance"]["synthetic"]
    assert "synthetic" in repr(fake)
    assert "Synthetic" in cli("info", fake.path).stdout
    assert fake.digest == rlhub_fake("bigfish-1M_E").digest != rlhub_fake("bigfish-1M_E", seed=1).digest


def test_every_family_with_spaces_gives_clean_fakes(rlhub_fake):
    specs = {
        (spec.family, str(spec.observation_space)[:20]): spec
        for spec in rlhub.list_datasets()
        if spec.observation_space
    }
    assert len(specs) >= 7
    for spec in specs.values():
        fake = rlhub_fake(f"{spec.family}:{spec.id}", length=8)
        assert (fake.manifest["action_space"], rlhub.check(fake)) == (spec.action_space, []), spec.id


def test_an_id_whose_schema_is_in_its_files_takes_spaces(rlhub_fake):
    name = next(f"{spec.family}:{spec.id}" for spec in rlhub.list_datasets() if not spec.observation_space)
    with pytest.raises(UsageError, match="observation_space="):
        rlhub_fake(name)
    fake = rlhub_fake(name, observation_space=Dict(arm=Box(2, np.inf, (3,))), action_space=Discrete(3, start=5))
    assert fake[:]["observation", "arm"].min() >= 2
    assert set(fake[:]["action"].tolist()) == {5, 6, 7}
