"""Publishing a store, and streaming it from the Hub and from buckets."""

import pytest

import rlhub
from rlhub.errors import DownloadError, FormatError, UsageError

from support.files import files_in
from support.lerobot import make_lerobot
from support.server import Fault
from support.streams import assert_same_batch, assert_same_batches

CAMERA = "observations/observation/camera.memmap"


@pytest.fixture
def signed_in(hub, monkeypatch):
    hub.token = "hf_notARealToken123"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    return hub


@pytest.mark.slow
def test_a_pushed_store_streams_and_downloads(signed_in, local, cli):
    address = cli("push", local.path, "lab/cubes", "--as", "store", "--licence", "mit").stdout.strip()
    streamed = rlhub.load_dataset(address, stream=True)
    assert (streamed.digest, streamed.manifest["licence"]) == (local.digest, "mit")
    assert_same_batches(streamed, local, normalize=True)
    assert rlhub.load_dataset(address).digest == local.digest
    assert b'"hf://lab/cubes", stream=True' in signed_in.repositories["lab/cubes"]["main"][1]["README.md"]
    with pytest.raises(UsageError, match="store"):
        rlhub.push(local, "lab/cubes", format="stor", licence="mit")


@pytest.mark.slow
def test_one_form_replaces_the_other_and_no_commit_shows_a_part(signed_in, local, monkeypatch):
    monkeypatch.setattr("rlhub.sharing.upload.FILES_A_COMMIT", 15)
    part = rlhub.load_dataset(local.path, keys=["observation.camera", "action"], max_episodes=1)
    rlhub.push(part, "lab/cubes", licence="mit")
    for dataset in (part, local.select([1])):
        signed_in.commits.clear()
        address = rlhub.push(dataset, "lab/cubes", format="store", licence="mit")
        assert not any(name.endswith("zarr.json") for name in signed_in.repositories["lab/cubes"]["main"][1])
        assert_same_batch(rlhub.load_dataset(address, stream=True)[:], dataset[:])
        assert len(signed_in.commits) > 1
        for commit, _ in signed_in.commits[:-1]:
            with pytest.raises(FormatError, match="not finished"):
                rlhub.load_dataset(f"hf://lab/cubes@{commit}")
    rlhub.push(part, "lab/cubes", licence="mit")
    assert not any(name.endswith((".memmap", "rlhub.json")) for name in signed_in.repositories["lab/cubes"]["main"][1])


def test_an_expired_address_and_a_rate_limit(hub, local, monkeypatch):
    hub.add_repository("lab/cubes", local.path)
    streamed = rlhub.load_dataset("hf://lab/cubes", stream=True, keys=["observation.camera"])
    streamed[0], streamed[50]
    hub.misbehave(hub.redirected[-1].path, Fault(status=403))
    hub.limits["resolvers"], waits = 1, []
    monkeypatch.setattr("rlhub.fetch.http.time.sleep", lambda seconds: (waits.append(seconds), hub.used.clear()))
    assert streamed[100]["observation", "camera"].equal(local[100]["observation", "camera"])
    assert sum(waits) == 301


@pytest.mark.slow
def test_many_requests_at_once_ask_the_hub_once(hub, local):
    hub.add_repository("lab/cubes", local.path)
    streamed = rlhub.load_dataset("hf://lab/cubes", stream=True, keys=["observation.camera"])
    hub.seen.clear(), hub.redirected.clear()
    steps = list(range(0, 240, 8))
    assert streamed[steps]["observation", "camera"].equal(local[steps]["observation", "camera"])
    assert len(hub.seen) == 1 < len(steps) <= len(hub.redirected)


def test_the_hubs_digests_show_a_store_that_is_half_replaced(hub, local):
    files = files_in(local.path)
    hub.add_repository("lab/cubes", files | {CAMERA: files[CAMERA][::-1]})
    with pytest.raises(DownloadError, match=r"camera\.memmap: it does not fit"):
        rlhub.load_dataset("hf://lab/cubes", stream=True)


def check_bucket(address, local, put):
    for name, content in files_in(local.path).items():
        put(name, content)
    streamed = rlhub.load_dataset(address, stream=True)
    assert_same_batch(streamed[:20], local[:20])
    put(CAMERA, files_in(local.path)[CAMERA][::-1])
    with pytest.raises(DownloadError, match="has changed"):
        streamed[200]


@pytest.mark.slow
def test_s3(s3, local):
    check_bucket(
        "s3://lab/cubes", local, lambda name, data: s3.put_object(Bucket="lab", Key=f"cubes/{name}", Body=data)
    )


@pytest.mark.slow
def test_a_lerobot_repository_in_s3_with_forked_workers(s3, tmp_path):
    root = make_lerobot(tmp_path / "robot", cameras={"top": 2})
    for name, data in files_in(root).items():
        s3.put_object(Bucket="lab", Key=f"robot/{name}", Body=data)
    buffer = rlhub.ReplayBuffer(rlhub.load_dataset("s3://lab/robot", stream=True), 4)
    expected = rlhub.ReplayBuffer(rlhub.load_dataset(root), 4)
    for batch in buffer.dataloader(num_workers=2, batches_per_epoch=4, multiprocessing_context="fork", timeout=200):
        assert_same_batch(batch, expected.sample())


def test_gs(gs, local):
    check_bucket("gs://lab/cubes", local, lambda name, data: gs().pipe(f"gs://lab/cubes/{name}", data))
