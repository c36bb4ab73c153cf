"""Minari's `hdf5` storage, with frames as they are and not as JPEG."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from rlhub.core import spaces
from rlhub.core.episode import ACTION, FINAL_INFO, INFO, OBSERVATION, REWARD, TERMINATED, TRUNCATED, Block, take
from rlhub.core.progress import progress_bar
from rlhub.core.spaces import Space
from rlhub.core.trees import Array, Key, Leaves, starts_of
from rlhub.dataset.saving import blocks_of
from rlhub.dataset.view import View
from rlhub.sharing.lossy import Hdf5Names, for_hdf5, require_actions_and_rewards, with_next_observations
from rlhub.store.manifest import EnvironmentEntry, write_json

_GROUPS = {
    OBSERVATION: "observations",
    ACTION: "actions",
    REWARD: "rewards",
    TERMINATED: "terminations",
    TRUNCATED: "truncations",
    INFO: "infos",
}


def is_minari(path: Path) -> bool:
    return (path / "data" / "metadata.json").is_file()


class _Writer:
    def __init__(self, view: View, losses: list[str]) -> None:
        self._view, self._names = view, Hdf5Names(losses)
        self._spaces = {OBSERVATION: view.about["observation_space"], ACTION: view.about["action_space"]}
        self._texts: dict[Key, set[str]] = {}

    def _path(self, key: Key) -> str:
        space, parts = self._spaces.get(key[:1]), []
        for name in key[1:]:
            parts.append(f"_index_{name}" if space and space["type"] == "Tuple" else name)
            space = spaces.member(space, name)
        return self._names.of((_GROUPS[key[:1]], *parts) if key[:1] in _GROUPS else ("infos", *key))

    def episode(self, group: Any, leaves: Leaves, metadata: Leaves) -> None:
        for key, values in leaves.items():
            group.create_dataset(self._path(key), data=for_hdf5(values, key))
            if values.dtype.hasobject and key[:1] != INFO:
                self._texts.setdefault(key, set()).update(values.flat)
        for key, value in metadata.items():
            group.attrs[self._names.of(key[1:])] = for_hdf5(value, key)[0]

    def space(self, space: Space, key: Key) -> Any:
        """Minari's JSON for a space. A kind that it lacks becomes a Box."""
        match space["type"]:
            case "Tuple":
                members = [self.space(member, (*key, str(n))) for n, member in enumerate(space["subspaces"])]
                return {"type": "Tuple", "subspaces": members}
            case "Dict":
                named = {self._names.of((n,)): self.space(sub, (*key, n)) for n, sub in space["subspaces"].items()}
                return {"type": "Dict", "subspaces": named}
            case "Discrete":
                return {"type": "Discrete", "dtype": "int64", "n": space["n"], "start": space["start"]}
            case "MultiDiscrete":
                start = space.get("start", np.zeros_like(space["nvec"]).tolist())
                return {"type": "MultiDiscrete", "dtype": "int64", "nvec": space["nvec"], "start": start}
            case "MultiBinary":
                return {"type": "MultiBinary", "n": space["shape"][0] if len(space["shape"]) == 1 else space["shape"]}
            case "Text":
                texts = self._texts[key]
                charset = "".join(sorted({letter for text in texts for letter in text}))
                return {"type": "Text", "min_length": 0, "max_length": max(map(len, texts)), "charset": charset}
        dtype = self._view.columns[key].dtype
        low, high = spaces.bounds(space)
        if dtype.kind in "biu":
            least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            whole = np.frompyfunc(lambda bound: int(min(max(float(bound), least), most)), 1, 1)
            low, high = np.asarray(whole(low)), np.asarray(whole(high))
        return {"type": "Box", "dtype": dtype.name, "shape": space["shape"], "low": low.tolist(), "high": high.tolist()}


def _episode_rows(block: Block, number: int, start: int) -> Leaves:
    rows, own = slice(start, start + int(block.lengths[number])), slice(number, number + 1)
    leaves = take(block.observations | block.steps, rows)
    after = block.finals | {INFO + key[1:]: values for key, values in block.facts.items() if key[:1] == FINAL_INFO}
    leaves |= {key: np.concatenate([leaves[key], values[own]]) for key, values in after.items()}
    truncated: Array = leaves[TRUNCATED].copy()
    truncated[-1] |= not leaves[TERMINATED][-1]
    return leaves | {TRUNCATED: truncated}


def _environment_spec(environment: EnvironmentEntry | None, losses: list[str]) -> str | None:
    import gymnasium

    if environment is None:
        return None
    known = None if environment["wrappers"] else gymnasium.registry.get(environment["id"])
    if known is None or not isinstance(known.entry_point, str):
        losses.append(
            f"Minari names an environment by its code, and Gymnasium has none for {environment['id']} as it was."
        )
        return None
    spec = json.loads(known.to_json())
    limit = environment["max_episode_steps"] or known.max_episode_steps
    return json.dumps(spec | {"kwargs": spec["kwargs"] | environment["kwargs"], "max_episode_steps": limit})


def write_minari(view: View, folder: Path, name: str) -> list[str]:
    """`name` is the folder's final name, by which Minari will know the dataset."""
    import h5py

    require_actions_and_rewards(view, "Minari")
    losses: list[str] = []
    view = with_next_observations(view, "Minari", losses)
    writer, episodes = _Writer(view, losses), 0
    (folder / "data").mkdir()
    data = folder / "data" / "main_data.hdf5"
    with (
        h5py.File(data, "w", locking=False, track_order=True) as file,
        progress_bar("Exporting", view.size, "step") as bar,
    ):
        for block in blocks_of(view):
            episode_metadata = {key: values for key, values in block.facts.items() if key[:1] == INFO}
            for number, start in enumerate(starts_of(block.lengths).tolist()):
                group = file.create_group(f"episode_{episodes}")
                writer.episode(
                    group, _episode_rows(block, number, start), take(episode_metadata, slice(number, number + 1))
                )
                group.attrs.update(id=episodes, total_steps=block.lengths[number])
                if not block.final_known[number]:
                    group.attrs["final_observation_unknown"] = True
                episodes += 1
            bar.update(int(block.lengths.sum()))

    about, scores = view.about, view.about["reference_scores"] or (None, None)
    if not re.fullmatch(r"[-\w]+-v\d+", name):
        losses.append(f"minari.load_dataset finds only folders named like my-data-v0, and this one is {name}.")
    metadata = {
        "dataset_id": name if re.fullmatch(r"[-\w]+-v\d+", name) else "exported-v0",
        "minari_version": "0.5.0",
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": episodes,
        "total_steps": view.size,
        "dataset_size": round(data.stat().st_size / 1e6, 1),
        "observation_space": json.dumps(writer.space(about["observation_space"], OBSERVATION)),
        "action_space": about["action_space"] and json.dumps(writer.space(about["action_space"], ACTION)),
        "env_spec": _environment_spec(about["environment"], losses),
        "ref_min_score": scores[0],
        "ref_max_score": scores[1],
        "description": about["description"],
        "licence": about["licence"],
        "citation": about["citation"],
    }
    write_json(folder / "data" / "metadata.json", {key: value for key, value in metadata.items() if value is not None})
    return losses
