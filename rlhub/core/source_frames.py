"""What frames take in a source's own encoding, counted while it is converted."""

from rlhub.core.trees import Array, Key, dotted

# A row's number and its entry's end. A packet has a part of the index too.
_IMAGE_OVERHEAD, _PACKET_OVERHEAD = 16, 24


class SourceFrames:
    """For each field, the choices of `images` that keep its frames as they are, and a frame's mean size then."""

    def __init__(self) -> None:
        self._counts: dict[Key, tuple[tuple[str, ...], int, int]] = {}

    def add_images(self, key: Key, files: Array) -> None:
        self._add(key, ("compressed", "video"), sum(map(len, files)) + _IMAGE_OVERHEAD * len(files), len(files))

    def add_packets(self, key: Key, sizes: Array) -> None:
        self._add(key, ("video",), int(sizes.sum()) + _PACKET_OVERHEAD * len(sizes), len(sizes))

    def _add(self, key: Key, choices: tuple[str, ...], size: int, frames: int) -> None:
        _, size_before, frames_before = self._counts.get(key, (choices, 0, 0))
        self._counts[key] = choices, size_before + size, frames_before + frames

    def of(self, key: Key) -> dict[str, int]:
        choices, size, frames = self._counts.get(key, ((), 0, 1))
        return dict.fromkeys(choices, size // frames)

    def as_json(self) -> dict[str, dict[str, int]]:
        return {dotted(key): self.of(key) for key in list(self._counts)}
