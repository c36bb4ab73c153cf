"""The types that a plug-in needs to add formats and ids. See docs/architecture.md."""

from rlhub.core.episode import Episode
from rlhub.core.format import Conversion, Format
from rlhub.core.source import Source
from rlhub.core.spec import DatasetSpec, Environment, Family, Origin

__all__ = ["Conversion", "DatasetSpec", "Environment", "Episode", "Family", "Format", "Origin", "Source"]
