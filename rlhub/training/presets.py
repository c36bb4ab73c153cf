"""Published settings for each family of datasets, from presets.toml."""

import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.summary import origin_of
from rlhub.loading import registry


def preset_id(dataset: Dataset, preset: str | None) -> str:
    """The `family:id` whose presets apply."""
    if preset is not None:
        spec = None if preset == "none" else registry.find_spec(preset)
        return f"{spec.family}:{spec.id}" if spec else ""
    provenance = origin_of(view_behind(dataset))
    return f"{provenance.get('family')}:{provenance.get('name')}"


def preset_for(name: str, algo: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The settings for a `family:id`, and where they come from."""
    tables = tomllib.loads(Path(__file__).with_name("presets.toml").read_text(encoding="utf-8"))
    settings: dict[str, Any] = {}
    applied = []
    for entry in tables["preset"]:
        own = entry.get("all", {}) | entry.get(algo, {})
        if own and any(fnmatchcase(name, pattern) for pattern in entry["datasets"]):
            settings |= own
            applied.append(
                {"name": entry["name"], "source": entry["source"], "benchmarked": entry.get("benchmarked", False)}
            )
    for pattern, (actor, critic) in tables["rebrac_penalties"].items():
        if algo == "rebrac" and fnmatchcase(name, pattern):
            settings |= {"actor_penalty": actor, "critic_penalty": critic}
    return settings, applied
