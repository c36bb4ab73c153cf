"""Whatever a host does, a stream gives the right bytes or an error."""

import logging

import pytest

import rlhub
from rlhub.errors import DownloadError, OfflineError, UnreachableError

from support.server import Fault
from support.streams import assert_same_batch

CAMERA = "/data/observations/observation/camera.memmap"


@pytest.mark.parametrize(
    "fault",
    [
        Fault(ignore_range=True),
        Fault(ignore_range=True, drop_at=1000),
        Fault(drop_at=500_000),
        Fault(drop_at=500_000, without=("Content-Length",)),
        Fault(headers={"Content-Range": "bytes 600000-609999/1180800"}),
        Fault(gzipped=True),
        Fault(without=("ETag",)),
        Fault(status=503),
        Fault(status=429, headers={"Retry-After": "0"}),
    ],
    ids=lambda fault: str({name: value for name, value in vars(fault).items() if value}),
)
def test_a_bad_reply_is_asked_for_again(server, streamed, local, fault):
    server.misbehave(CAMERA, fault, fault)
    assert_same_batch(streamed[101:104], local[101:104])
    assert len(server.faults[CAMERA]) < 2


@pytest.mark.parametrize(
    ("fault", "said"), [(Fault(ignore_range=True), "does not serve ranges"), (Fault(without=("ETag",)), "no ETag")]
)
def test_a_host_that_cannot_stream_is_refused(server, address, fault, said):
    server.misbehave(CAMERA, *[fault] * 9)
    with pytest.raises(DownloadError, match=f"{said}.*Leave stream=True out"):
        rlhub.load_dataset(address, stream=True)


@pytest.mark.parametrize("change", [lambda data: data[::-1], lambda data: data[:9000], lambda data: None])
def test_a_changed_file_is_an_error_and_never_a_mix(server, address, streamed, local, change):
    streamed[:3]
    if (changed := change(server.files.pop(CAMERA))) is not None:
        server.files[CAMERA] = changed
    for dataset in (streamed, rlhub.load_dataset(address, stream=True)):
        assert_same_batch(dataset[:3], local[:3])
        with pytest.raises(DownloadError, match=r"camera\.memmap has changed.*refresh=True"):
            dataset[100]


def test_refresh_streams_what_replaced_it(server, address, streamed, local, tmp_path):
    streamed[:3]
    other = local.select([5, 4, 3, 2, 1, 0]).save(tmp_path / "other")
    server.add_folder("/data", other.path)
    assert_same_batch(rlhub.load_dataset(address, stream=True, refresh=True)[:3], other[:3])
    assert rlhub.load_dataset(address, stream=True).digest == other.digest
    with pytest.raises(DownloadError, match="has changed"):
        streamed[100]


def test_an_outage_outlasts_the_retries_and_is_waited_out(server, streamed, local, monkeypatch, caplog):
    server.misbehave(CAMERA, *[Fault(status=503)] * 30)
    with pytest.raises(UnreachableError, match=r"HTTP 503.*RLHUB_STREAM_WAIT"):
        streamed[100]
    monkeypatch.setenv("RLHUB_STREAM_WAIT", "60")
    monkeypatch.setattr("rlhub.streaming.remote_bytes._OUTAGE_PAUSE", 0)
    with caplog.at_level(logging.WARNING):
        assert_same_batch(streamed[100], local[100])
    assert caplog.text.count("The stream waits") == 1


def test_cached_frames_serve_offline(server, address, streamed, local, monkeypatch):
    streamed[:30]
    server.seen.clear()
    monkeypatch.setenv("RLHUB_OFFLINE", "1")
    monkeypatch.setenv("RLHUB_STREAM_WAIT", "60")
    again = rlhub.load_dataset(address, stream=True)
    assert_same_batch(again[:30], local[:30])
    with pytest.raises(OfflineError, match="not in the cache"):
        again[200]
    assert not server.seen


def test_credentials_in_an_address_are_sent_and_never_stored(server, address, local, cache):
    streamed = rlhub.load_dataset(address.replace("//", "//me:sesame@"), stream=True)
    for step in (0, 100):
        assert_same_batch(streamed[step], local[step])
    assert all("Authorization" in seen.headers for seen in server.seen)
    assert not any(b"sesame" in path.read_bytes() for path in cache.rglob("*") if path.is_file())
