"""Sources on S3 and Google Cloud Storage."""

import pytest

import rlhub
from rlhub.errors import DownloadError, UnreachableError

from support.episodes import rich_episode
from support.files import files_in


@pytest.fixture
def data(tmp_path):
    return rlhub.from_episodes([rich_episode(n, 20) for n in range(10)], tmp_path / "data")


@pytest.mark.filterwarnings("ignore::rlhub.errors.DataWarning")
def test_folders_files_and_stores_load_from_s3(s3, data, tmp_path):
    rlhub.export(data, tmp_path / "out" / "my cubes.zarr")
    rlhub.export(data, tmp_path / "out" / "cubes.hdf5", format="d4rl")
    data.save(tmp_path / "out" / "store")
    for name, content in files_in(tmp_path / "out").items():
        s3.put_object(Bucket="lab", Key=name, Body=content)
    assert rlhub.load_dataset("s3://lab/my cubes.zarr").digest == data.digest
    assert rlhub.load_dataset("s3://lab/store").digest == data.digest
    assert rlhub.load_dataset("s3://lab/cubes.hdf5").digest == rlhub.load_dataset(tmp_path / "out/cubes.hdf5").digest
    with pytest.raises(DownloadError, match="s3://lab/nothing"):
        rlhub.load_dataset("s3://lab/nothing")


def test_gs_goes_through_fsspec(gs, data, tmp_path):
    rlhub.export(data, tmp_path / "out")
    for name, content in files_in(tmp_path / "out").items():
        gs().pipe(f"gs://lab/cubes/{name}", content)
    assert rlhub.load_dataset("gs://lab/cubes").digest == data.digest


class HttpError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (OSError("Forbidden: lab\nThe caller lacks storage.objects.get."), r"access is denied .*storage\.objects\.get"),
        (HttpError(401, "The caller is anonymous"), r"access is denied \(The caller is anonymous"),
        (HttpError(400, "The requester pays"), r"refused \(The requester pays"),
    ],
)
def test_a_denial_from_gcsfs_is_not_an_outage(gs, monkeypatch, error, said):
    def forbidden(*_, **__):
        raise error

    monkeypatch.setattr(gs, "info", forbidden)
    with pytest.raises(DownloadError, match=said) as raised:
        rlhub.load_dataset("gs://lab/log.csv")
    assert not isinstance(raised.value, UnreachableError)


@pytest.mark.parametrize("max_steps", [None, 30_000])
def test_an_object_that_changes_between_ranges_is_never_spliced(gs, monkeypatch, max_steps):
    def table(reward):
        rows = (f"{row // 10_000},1.5,0.5,{reward},0\n" for row in range(40_000))
        return ("episode,obs,action,reward,terminated\n" + "".join(rows)).encode()

    def replacing(files, path, start, end):
        if start and not replaced:
            replaced.append(files.pipe(path, table(2)))
        return read(files, path, start, end)

    replaced, read = [], gs.cat_file
    gs().pipe("gs://lab/log.csv", table(1))
    monkeypatch.setattr(gs, "cat_file", replacing)
    assert set(rlhub.load_dataset("gs://lab/log.csv", max_steps=max_steps).to_numpy()["rewards"].ravel()) == {2}
