"""Nothing in a dataset reaches outside its folder."""

import tarfile

import h5py
import numpy as np
import pytest

import rlhub
from rlhub.errors import FormatError

from support.files import npy_bytes, tar_bytes
from support.procgen import procgen_episode

MEMBER = "bigfish/20230329T100243_0_10_10_1.00.npy"


def test_member_and_field_names_are_never_paths(tmp_path, cache):
    episode = procgen_episode(10) | {"../../../escaped": np.zeros(10), str(tmp_path / "escaped"): np.zeros(10)}
    (tmp_path / "data.tar").write_bytes(tar_bytes({f"../../{MEMBER}": npy_bytes(episode)}))
    dataset = rlhub.load_dataset(tmp_path / "data.tar")
    assert len(dataset[0]["info"].keys()) == 2
    assert [path.parent for path in tmp_path.rglob("*escaped*")] == [dataset.path / "steps" / "info"] * 2


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_links_in_archives_are_not_followed(tmp_path, kind):
    (tmp_path / "secret.npy").write_bytes(npy_bytes(procgen_episode(10)))
    entry = tarfile.TarInfo(MEMBER)
    entry.type, entry.linkname = kind, str(tmp_path / "secret.npy")
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.addfile(entry)
    with pytest.raises(FormatError, match="is a link"):
        rlhub.load_dataset(tmp_path / "data.tar", format="gendgrl")


@pytest.mark.parametrize("how", ["link", "storage", "virtual"])
@pytest.mark.parametrize("field", ["observations", "infos/raw"])
def test_hdf5_never_reads_another_file(tmp_path, field, how):
    with h5py.File(tmp_path / "secret.h5", "w") as secret:
        secret["values"] = np.ones(4)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update(dict.fromkeys({"observations", "actions", "rewards", "terminals"} - {field}, np.zeros(4)))
        if how == "link":
            file[field] = h5py.ExternalLink(tmp_path / "secret.h5", "values")
        elif how == "storage":
            file.create_dataset(field, (4,), "u1", external=[(str(tmp_path / "secret.h5"), 0, 4)])
        else:
            layout = h5py.VirtualLayout((4,), "f8")
            layout[:] = h5py.VirtualSource(tmp_path / "secret.h5", "values", (4,))
            file.create_virtual_dataset(field, layout)
    with pytest.raises(FormatError, match=r"is a link|in another file"):
        rlhub.load_dataset(tmp_path / "data.h5")


@pytest.mark.parametrize("id", ["minari:../../x/y-v0", "lerobot:../x", "d4rl:../hopper-medium-v2", "a/../../b-v0"])
def test_an_id_reaches_nothing_outside_the_cache_and_the_mirror(tmp_path, id):
    with pytest.raises(rlhub.RlhubError):
        rlhub.load_dataset(id)
    assert {path.name for path in tmp_path.iterdir()} <= {"cache"}
