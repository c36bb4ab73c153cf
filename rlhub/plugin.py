"""What a plug-in needs to add formats and ids: the types, and safe readers. See docs/plugins.md."""

from rlhub.core.cutting import Episodes, cut_episodes
from rlhub.core.episode import Episode
from rlhub.core.format import Conversion, Format
from rlhub.core.hdf5 import hdf5_arrays, hdf5_has, open_hdf5
from rlhub.core.pickles import load_pickle
from rlhub.core.source import Source
from rlhub.core.spec import DatasetSpec, Environment, Family, Origin
from rlhub.core.video.files import read_video

__all__ = [
    "Conversion",
    "DatasetSpec",
    "Environment",
    "Episode",
    "Episodes",
    "Family",
    "Format",
    "Origin",
    "Source",
    "cut_episodes",
    "hdf5_arrays",
    "hdf5_has",
    "load_pickle",
    "open_hdf5",
    "read_video",
]
