"""Pushing to the Hub, and loading what was pushed."""

import logging

import numpy as np
import pytest
from click.testing import CliRunner

import rlhub
from rlhub.cli import main
from rlhub.errors import DownloadError, UsageError

from support.episodes import numbered_episodes, rich_episode
from support.files import files_in
from support.server import Fault, Server
from support.stored import assert_same_data

TOKEN = "hf_notARealToken123"


@pytest.fixture
def data(tmp_path):
    return rlhub.from_episodes([rich_episode(n, 20) for n in range(10)], tmp_path / "data")


@pytest.fixture
def signed_in(hub, monkeypatch):
    hub.token = TOKEN
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return hub


def test_what_is_pushed_comes_back_by_revision(data, signed_in, tmp_path):
    first = rlhub.push(data, "lab/cubes", licence="cc-by-4.0")
    other = rlhub.from_episodes(numbered_episodes(2, 3), tmp_path / "other")
    rlhub.push(other, "lab/cubes", licence="mit")
    assert rlhub.load_dataset(first).digest == data.digest
    assert rlhub.load_dataset(first).manifest["licence"] == "cc-by-4.0"
    assert rlhub.load_dataset("hf://lab/cubes").digest == other.digest
    assert not any("camera" in name for name in signed_in.repositories["lab/cubes"]["main"][1])


def test_the_card_has_the_facts_and_keeps_text_as_text(signed_in, tmp_path):
    from huggingface_hub import DatasetCard

    episode = numbered_episodes(3)[0] | {"infos": {"<img src=x>|[a](b)": np.zeros(3)}}
    rlhub.push(rlhub.from_episodes([episode], tmp_path / "odd"), "lab/odd", license="mit")
    card = DatasetCard(signed_in.repositories["lab/odd"]["main"][1]["README.md"].decode())
    assert card.data.license == "mit"
    assert "3 steps in 1 episode " in card.text
    assert 'load_dataset("hf://lab/odd")' in card.text
    assert "<img" not in card.text
    assert "[a]" not in card.text


def test_a_sample_fetches_only_the_chunks_that_it_needs(data, signed_in, monkeypatch):
    monkeypatch.setattr("rlhub.sharing.zarr.CHUNK_BYTES", (16 * 16 * 3 * 21,) * 2)
    address = rlhub.push(data, "lab/cubes", licence="mit")
    assert_same_data(rlhub.load_dataset(address, max_episodes=2), data.select([0, 1]))
    assert len({seen.path for seen in signed_in.gets("camera/c/")}) == 2
    assert sum("camera/c/" in name for name in signed_in.repositories["lab/cubes"]["main"][1]) == 10


@pytest.mark.parametrize(("licence", "said"), [(None, "unknown"), ("cc-by-nc-4.0", "non-commercial")])
def test_a_doubtful_licence_is_named_and_asked_about(data, signed_in, licence, said):
    with pytest.raises(UsageError, match=said):
        rlhub.push(data, "lab/cubes", licence=licence)
    words = ["push", str(data.path), "lab/cubes", *(["--licence", licence] if licence else [])]
    for answer in ("n\n", ""):
        refused = CliRunner().invoke(main, words, input=answer)
        assert (refused.exit_code, said in refused.stderr) == (1, True)
    assert not signed_in.seen
    assert rlhub.load_dataset(CliRunner().invoke(main, words, input="y\n").stdout.split()[-1]).digest == data.digest


def test_a_push_never_lands_on_other_data_or_in_public_by_mistake(data, signed_in):
    signed_in.add_repository("lab/other", {"train.parquet": b"x"})
    with pytest.raises(UsageError, match="holds other data"):
        rlhub.push(data, "lab/other", licence="mit")
    with pytest.raises(UsageError, match="is public"):
        rlhub.push(data, "lab/other", licence="mit", private=True, overwrite=True)
    rlhub.push(data, "lab/secret", licence="mit", private=True)
    assert signed_in.private == {"lab/secret"}


def test_the_token_reaches_no_log_file_or_other_host(data, signed_in, cache, caplog):
    caplog.set_level(logging.DEBUG, "rlhub")
    address = rlhub.push(data, "lab/cubes", licence="mit")
    commit, files = signed_in.repositories["lab/cubes"]["main"]
    with Server() as elsewhere:
        moved = elsewhere.add("/blob", files["steps/action/c/0/0"]).replace("127.0.0.1", "localhost")
        redirect = Fault(status=302, headers={"Location": moved})
        signed_in.misbehave(f"/datasets/lab/cubes/resolve/{commit}/steps/action/c/0/0", redirect)
        assert rlhub.load_dataset(address).digest == data.digest
        assert [TOKEN in str(seen.headers) for seen in elsewhere.seen] == [False]
    assert TOKEN not in caplog.text
    assert not any(TOKEN.encode() in content for content in (*files_in(cache).values(), *files.values()))


def test_a_refused_token_says_how_to_sign_in(data, signed_in, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(DownloadError, match="hf auth login") as raised:
        rlhub.push(data, "lab/cubes", licence="mit")
    assert "hf_wrong" not in str(raised.value)


def test_two_spellings_of_the_licence_must_agree(data):
    with pytest.raises(UsageError, match="two spellings"):
        rlhub.push(data, "lab/cubes", licence="mit", license="cc0-1.0")
