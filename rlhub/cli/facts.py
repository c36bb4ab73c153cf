"""What `rlhub info` says about a registry entry and about a store."""

from typing import Any

from rlhub.cli.output import for_command
from rlhub.core import spaces
from rlhub.core.spec import DatasetSpec
from rlhub.core.trees import dotted
from rlhub.core.wording import format_bytes
from rlhub.dataset.dataset import Dataset, view_behind
from rlhub.dataset.old_entries import corrected
from rlhub.dataset.scoring import can_be_scored, id_can_be_scored, scores_by_success
from rlhub.dataset.simulators import LIBRARIES
from rlhub.dataset.summary import endings_line, ends_terminated, environment_line, returns_line, returns_of


def spec_facts(spec: DatasetSpec) -> dict[str, Any]:
    sizes = [origin.size or sum(file.size or 0 for file in origin.files) for origin in spec.origins]
    return {
        **{name: getattr(spec, name) for name in ("id", "family", "aliases", "format", "revision", "withdrawn")},
        **spec.as_json(),
        "can_be_scored": id_can_be_scored(spec),
        "urls": spec.urls,
        "download_bytes": next(filter(None, sizes), None),
        **{name: getattr(spec, name) for name in ("disk_bytes", "steps", "episodes")},
        "disk_bytes_by_images": spec.disk_bytes_by_images and {"raw": spec.disk_bytes, **spec.disk_bytes_by_images},
        "path": None,
    }


def store_facts(dataset: Dataset) -> dict[str, Any]:
    view = view_behind(dataset)
    address = view.store and view.store.address
    facts: dict[str, Any] = {
        **view.about,
        **({"streamed_from": address} if address else {}),
        "can_be_scored": can_be_scored(view.about["environment"]),
        "steps": view.size,
        "episodes": len(view.lengths),
        "digest": view.digest,
        "path": None if address else view.store and view.store.path,
        "disk_bytes": view.store and view.store.size,
        "terminated_episodes": int(ends_terminated(view).sum()),
        "unknown_final_observations": int((~view.final_known).sum()),
        "fields": [dotted(key) for key in view.columns],
        "episode_fields": [dotted(key) for key in view.episode_columns],
    }
    if (returns := returns_of(view)) is not None:
        facts["returns"] = {name: float(getattr(returns, name)()) for name in ("mean", "min", "max")}
    return facts


def _size(count: int | None, *, is_exact: bool) -> str:
    return "unknown" if not count else format_bytes(count) if is_exact else f"about {format_bytes(count)}"


def _scoring(facts: dict[str, Any]) -> str:
    if facts["can_be_scored"] is None:
        return "if its files name a Gymnasium environment"
    if not facts["can_be_scored"]:
        return "only in a simulator of your own"
    library = LIBRARIES.get(corrected(facts["environment"])["library"])
    return f"yes, with the extra {library.extra}" if library else "yes"


def _scale(facts: dict[str, Any]) -> str:
    if scores_by_success(facts["environment"]):
        return "the percentage of episodes that succeed"
    scores = facts["reference_scores"]
    return f"{scores[0]:g} is 0, and {scores[1]:g} is 100" if scores else "normalised scores not available"


def readable(facts: dict[str, Any]) -> dict[str, Any]:
    """The facts as lines for people."""
    provenance, is_built = facts.get("provenance") or {}, "digest" in facts
    returns, converter = facts.get("returns"), provenance.get("converter")
    source = (provenance.get("source") or {}).get("url")
    lines = {
        "id": facts["id"],
        "also": ", ".join(facts.get("aliases", ())),
        "family": facts.get("family"),
        "withdrawn": facts.get("withdrawn"),
        "about": facts["description"],
        "licence": facts["licence"] or "unknown",
        "cite": facts["citation"],
        "origin": source or facts.get("urls"),
        "environment": environment_line(facts["environment"]),
        "can be scored": _scoring(facts),
        "scores": _scale(facts),
        "observation": facts["observation_space"] and spaces.summary(facts["observation_space"]),
        "action": facts["action_space"] and spaces.summary(facts["action_space"]),
        "steps": facts["steps"] and f"{'' if is_built else 'about '}{facts['steps']:,}",
        "episodes": facts["episodes"] and f"{facts['episodes']:,}",
        "download": _size(facts["download_bytes"], is_exact=True) if facts.get("urls") else None,
        "on disk": _size(facts["disk_bytes"], is_exact=is_built),
        "by --images": ", ".join(
            f"{choice} {_size(size, is_exact=is_built and size == facts['disk_bytes'])}"
            for choice, size in facts.get("disk_bytes_by_images", {}).items()
        ),
    }
    if not is_built:
        return lines | {"path": "not in the cache"}
    return lines | {
        "endings": endings_line(facts["terminated_episodes"], facts["episodes"], facts["unknown_final_observations"]),
        "return": returns and returns_line(returns["mean"], returns["min"], returns["max"]),
        "fields": ", ".join(facts["fields"]),
        "converter": converter and f"{converter['name']}, version {converter['version']}",
        "unverified": None
        if provenance.get("verified", True)
        else "the source was not read to its end, or not proved whole",
        "notes": list(map(for_command, facts["notes"])),
        "skipped": facts["skipped_episodes"],
        "digest": facts["digest"],
        "path": facts["path"],
        "streamed from": facts.get("streamed_from"),
    }
