"""Options that find nothing to act on in the data. None is ignored in silence."""

import numpy as np

from rlhub.core.episode import ACTION, Block
from rlhub.core.format import Conversion
from rlhub.core.images import is_image
from rlhub.core.trees import dotted
from rlhub.core.wording import listed
from rlhub.store.column_writers import decoded_layout
from rlhub.store.image_encoding import is_encoded

_FRAMES = "Frames are observations of uint8, with sides of 16 or more."


def warn_of_idle_options(block: Block, conversion: Conversion) -> None:
    """It is no error, since one call may serve many datasets."""
    options = conversion.options
    if "discrete" in options and not any(key[:1] == ACTION for key in block.steps):
        conversion.warn("The data has no actions, so discrete= changed nothing.")
    if not (given := sorted(options.keys() & {"image_size", "images"})):
        return
    others = {
        key: values
        for key, values in block.observations.items()
        if not is_encoded(values) and not decoded_layout(values) and not is_image(values.dtype, values.shape[1:])
    }
    if len(others) == len(block.observations):
        for option in given:
            conversion.warn(f"The data has no frames, so {option}= changed nothing. {_FRAMES}")
    elif "image_size" in given:
        frame_dtype = np.dtype(np.uint8)
        if alike := [dotted(key) for key, values in others.items() if is_image(frame_dtype, values.shape[1:])]:
            conversion.warn(f"Did not resize {listed(alike)}. {_FRAMES}")
