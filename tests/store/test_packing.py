"""The two lossless encodings of raw frames."""

import hashlib
import io
import json
import shutil
import zlib
from contextlib import suppress

import numpy as np
import pytest

import rlhub
from rlhub.errors import StoreError
from rlhub.store import packing
from rlhub.store.manifest import MANIFEST, content_digest
from rlhub.store.packing import PACKINGS, PIXEL_LZ, XOR_ZSTD, CorruptFrameError, Entries

LARGE = (130, 260, 2)
"""Its far distances take three bytes."""
SHAPES = [(3, 24, 40), (24, 40, 3), (24, 40), (24, 40, 1), (4, 24, 40), (24, 40, 9), (1, 1), (3, 4, 5), LARGE]


def film(shape, count=6):
    """Scenes that call for every kind of sequence. They are plain arithmetic, so that no library can change them."""
    size = int(np.prod(shape))
    noise = np.frombuffer(hashlib.shake_128(b"film").digest(size * (count + 1)), np.uint8).reshape(-1, size)
    background = np.concatenate([noise[0, : size // 3], np.arange(size // 3) % 5, noise[0] // 128])[:size]
    frames = np.tile(background.astype(np.uint8), (count, 1))
    for step, frame in enumerate(frames):
        frame[size // 2 :] = np.roll(frame[size // 2 :], 9 * step)
        frame[37 * step :][: 20 * step] = noise[step + 1, : 20 * step][: len(frame[37 * step :])]
        frame[size - size // 5 * (step % 2) :] = step
    return frames.reshape(count, *shape)


def unpacked(encoding, entries, rows, key_rows, shape):
    data, ends = np.frombuffer(b"".join(entries), np.uint8), np.cumsum([0, *map(len, entries)])

    def read(numbers):
        return Entries(data, ends[numbers], ends[numbers + 1])

    return packing.unpack_frames(encoding, np.array(rows), np.array(key_rows), shape, read)


def one_group(encoding, frames):
    return packing.pack_frames(encoding, frames, np.arange(len(frames)) == 0)


def decoded_as_documented(entry, key_pixels, pixels, channels, kinds):
    """docs/store-format.md, one pixel at a time. It adds the kinds of distance that it meets to `kinds`."""
    file, string, stated = io.BytesIO(entry[:-4]), list(key_pixels), 1

    def leb128():
        byte = file.read(1)[0]
        return byte if byte < 128 else byte - 128 + 128 * leb128()

    while len(string) < len(key_pixels) + pixels:
        head = file.read(1)[0]
        kind, literals, length = head % 4, head // 4 % 4, head // 16
        literals += leb128() if literals == 3 else 0
        length += leb128() if length == 15 else 0
        if kind >= 2:
            size = 1 if kind == 2 else next(size for size in (1, 2, 3) if 2 * pixels - 1 < 256**size)
            stated = int.from_bytes(file.read(size), "little") + 1
        string += [file.read(channels) for _ in range(literals)]
        for _ in range(length):
            string.append(string[-(stated if kind else pixels)])
        kinds.add(kind)
    assert not file.read()
    return string[len(key_pixels) :]


@pytest.mark.parametrize("encoding", PACKINGS)
@pytest.mark.parametrize("shape", SHAPES)
def test_any_rows_come_back_exactly(encoding, shape, monkeypatch):
    monkeypatch.setattr(packing, "_LEAST_BYTES_FOR_A_THREAD", 1)
    monkeypatch.setattr("rlhub.store.packing.xor_zstd._CACHED_BYTES", 1)
    rng = np.random.default_rng(0)
    frames = np.concatenate([film(shape, 40), rng.integers(0, 256, (3, *shape), np.uint8), np.zeros((2, *shape), "u1")])
    key_rows = np.repeat([0, 32, 40, 43, 44], [32, 8, 3, 1, 1])
    entries = packing.pack_frames(encoding, frames, key_rows == np.arange(45))
    rows = rng.permutation(np.arange(135) % 45)
    np.testing.assert_array_equal(unpacked(encoding, entries, rows, key_rows[rows], shape), frames[rows])


def test_pixel_lz_is_as_documented():
    kinds = set()
    for shape, channels in (((3, 24, 40), 3), ((4, 24, 40), 1), (LARGE, 2)):
        frames = film(shape, 3)
        entries, pixels = one_group(PIXEL_LZ, frames), frames[0].size // channels
        key = decoded_as_documented(entries[0], [], pixels, channels, kinds)
        others = [decoded_as_documented(entry, key, pixels, channels, kinds) for entry in entries[1:]]
        in_reading_order = frames.transpose(0, 2, 3, 1) if shape[0] == 3 else frames
        assert [b"".join(string) for string in (key, *others)] == [frame.tobytes() for frame in in_reading_order]
        assert int.from_bytes(entries[2][-4:], "little") == zlib.adler32(entries[0][:-4] + entries[2][:-4])
    assert kinds == {0, 1, 2, 3}


def test_pixel_lz_always_writes_the_same_bytes():
    """Lock files hold their digest."""
    written = b"".join(entry for shape in SHAPES for entry in one_group(PIXEL_LZ, film(shape)))
    assert hashlib.sha256(written).hexdigest()[:16] == "1d87a3b001fae1f0"


@pytest.mark.parametrize("damaged", [0, 1])
def test_pixel_lz_finds_any_changed_byte(damaged):
    entries = one_group(PIXEL_LZ, film((16, 16), 2))
    for position in range(len(entries[damaged])):
        changed = [bytearray(entry) for entry in entries]
        changed[damaged][position] ^= 1 << position % 8
        with pytest.raises(CorruptFrameError, match=r"^1$"):
            unpacked(PIXEL_LZ, changed, [1], [0], (16, 16))


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\x40",  # A match in the key frame, by the key frame.
        b"\x36a\x01",  # A match from before the first pixel.
        b"\x45a",  # A match beyond the frame's end.
        b"\x25a",  # Too few pixels.
        b"\x35a\x00",  # Bytes that are left over.
        b"\x0c\x01abc",  # Fewer literals than it says.
        b"\x0c\x02abcde",  # Literals beyond the frame's end.
        b"\xfd" + b"\xff" * 10,  # The largest counts.
        b"\x01" * 200,  # Longer than any entry.
    ],
)
def test_pixel_lz_refuses_bad_sequences_under_a_right_checksum(body):
    def decoded(body):
        return unpacked(PIXEL_LZ, [body + zlib.adler32(body).to_bytes(4, "little")], [0], [0], (2, 2))

    assert decoded(b"\x35a").tobytes() == b"aaaa"
    with pytest.raises(CorruptFrameError):
        decoded(body)


@pytest.mark.parametrize(("shape", "channels"), [((6, 9), 1), ((6, 9, 3), 3)])
def test_pixel_lz_refuses_any_other_sequences_or_decodes_them_as_documented(shape, channels):
    rng, outcomes, entries = np.random.default_rng(0), set(), one_group(PIXEL_LZ, film(shape, 2))
    key = decoded_as_documented(entries[0], [], 54, channels, set())
    for _ in range(400):
        body = np.frombuffer(entries[1][:-4], np.uint8).copy()
        body[rng.integers(len(body), size=2)] = rng.integers(256, size=2)
        entry = body.tobytes() + zlib.adler32(entries[0][:-4] + body.tobytes()).to_bytes(4, "little")
        found = None
        with suppress(CorruptFrameError):
            found = unpacked(PIXEL_LZ, [entries[0], entry], [1], [0], shape).tobytes()
        assert found is None or found == b"".join(decoded_as_documented(entry, key, 54, channels, set()))
        outcomes.add(found is None)
    assert outcomes == {False, True}


@pytest.mark.parametrize("encoding", PACKINGS)
def test_a_cut_frame_or_one_of_another_size_is_named(encoding):
    entries = one_group(encoding, film((24, 40)))
    others = (one_group(encoding, film(shape))[3] for shape in ((24, 39), (24, 41)))
    for wrong in (b"", entries[3][:-1], entries[3][1:], bytes(len(entries[3])), *others):
        with pytest.raises(CorruptFrameError, match=r"^3$"):
            unpacked(encoding, [*entries[:3], wrong, *entries[4:]], [5, 3, 0, 2], [0] * 4, (24, 40))


def test_a_frame_is_never_built_on_another_key_frame():
    entries = packing.pack_frames(PIXEL_LZ, film((24, 40)), np.arange(6) % 3 == 0)
    for key_row in (0, 2, 4, 5, -1, 1 << 40):
        with pytest.raises(CorruptFrameError, match=r"^4$"):
            unpacked(PIXEL_LZ, entries, [4], [key_row], (24, 40))


@pytest.fixture
def source(tmp_path):
    """A game's screen and a camera with noise, which swap after the first episode."""
    screen = np.repeat(film((24, 40, 3), 1), 80, axis=0)
    screen[np.arange(80), 5, np.arange(80) % 40] = 255
    camera = screen ^ np.random.default_rng(0).integers(0, 4, screen.shape, np.uint8)
    screen[40:], camera[40:] = camera[40:].copy(), screen[40:].copy()
    episodes = [
        {"observations": {"screen": screen[rows], "camera": camera[rows]}} for rows in np.split(np.arange(80), 2)
    ]
    rlhub.export(rlhub.from_episodes(episodes, tmp_path / "raw"), tmp_path / "frames.zarr")
    return tmp_path / "frames.zarr"


def encodings(dataset):
    return {leaf["key"][-1]: leaf["encoding"] for leaf in dataset.manifest["leaves"] if "decoded" in leaf}


@pytest.mark.parametrize(("images", "screen", "version"), [("compressed", PIXEL_LZ, 2), ("compressed-v1", XOR_ZSTD, 1)])
def test_each_field_gets_the_encoding_that_suits_it_and_a_copy_keeps_it(source, tmp_path, images, screen, version):
    packed = rlhub.load_dataset(source, images=images)
    assert encodings(packed) == {"screen": screen, "camera": XOR_ZSTD}
    assert packed.manifest["format_version"] == version
    assert (packed[:] == rlhub.load_dataset(source)[:]).all()
    assert packed[:0]["observation", "screen"].shape == (0, 24, 40, 3)
    assert packed.save(tmp_path / "copy").digest == packed.digest


@pytest.mark.parametrize("part", ["bytes", "ends"])
@pytest.mark.parametrize("images", ["compressed", "compressed-v1"])
def test_a_damaged_store_names_the_field_and_the_row(source, images, part):
    path = rlhub.load_dataset(source, images=images).path
    (file,) = path.glob(f"blobs/**/screen/{part}.memmap")
    file.write_bytes(b"\xf7" * 8 + file.read_bytes()[8:])
    with pytest.raises(StoreError, match=r"observation\.screen, the compressed frame of row 0 is corrupt.*refresh"):
        rlhub.load_dataset(path)[0]


@pytest.mark.parametrize("decoded", [{"dtype": "float32"}, {"shape": []}, {"shape": [-24, -40, 3]}])
def test_a_manifest_must_describe_frames(source, decoded):
    dataset = rlhub.load_dataset(source, images="compressed")
    manifest = json.loads((dataset.path / MANIFEST).read_text())
    next(leaf for leaf in manifest["leaves"] if leaf["encoding"] == PIXEL_LZ)["decoded"] |= decoded
    (dataset.path / MANIFEST).write_text(json.dumps(manifest | {"digest": content_digest(manifest)}))
    with pytest.raises(StoreError, match="does not hold frames"):
        rlhub.load_dataset(dataset.path)


def test_a_lock_from_either_version_gets_its_store(mirror, cli, cache, tmp_path):
    url, lock, file = "https://example.org/frames.npz", tmp_path / "rlhub.lock", io.BytesIO()
    np.savez(file, observations=np.repeat(film((24, 40), 1), 3, axis=0), actions=[0, 1, 2], terminals=[0, 0, 1])
    mirror.add(url, file.getvalue())
    cli("lock", url, "--images", "compressed", "--out", lock)
    old = rlhub.load_dataset(url, images="compressed-v1").digest
    shutil.rmtree(cache)
    new = rlhub.load_dataset(url, images="compressed", lock=lock)
    assert encodings(new) == {"observation": PIXEL_LZ}

    content = json.loads(lock.read_text())
    del content["datasets"][0]["store_version"]
    content["datasets"][0]["digest"] = old
    lock.write_text(json.dumps(content))
    assert rlhub.load_dataset(url, images="compressed", lock=lock).digest == old
    assert rlhub.load_dataset(url, images="compressed").digest == new.digest != old
