"""What `export` takes for this format alone."""

import math
from dataclasses import dataclass
from numbers import Real

from rlhub.errors import UsageError, check_text, unknown_choice
from rlhub.sharing.texts import is_utf8

ENCODERS = {
    "av1": ("libsvtav1", {"preset": "12"}),
    "h264": ("libx264", {}),
    "hevc": ("libx265", {"x265-params": "open-gop=0:log-level=error"}),
}
"""For each lossy codec, FFmpeg's encoder and its own settings."""


@dataclass(frozen=True, kw_only=True)
class Options:
    fps: float | None
    task: str | None
    codec: str | None

    def __post_init__(self) -> None:
        rate: object = self.fps
        if rate is not None:
            if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < float(rate) < math.inf:
                raise UsageError(f"fps must be a positive number, not {rate!r}.")
            object.__setattr__(self, "fps", float(rate))
        if self.task is not None and not is_utf8(check_text("task", self.task)):
            raise UsageError(f"task must be text that UTF-8 can spell, not {self.task!r}.")
        if self.codec is not None and check_text("codec", self.codec) not in ENCODERS:
            raise unknown_choice("codec", self.codec, ENCODERS)
