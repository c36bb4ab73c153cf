"""The README that goes to the Hub with a dataset."""

import re
from typing import Any

from rlhub.core.trees import dotted
from rlhub.dataset.alignment import leaf_spaces_of
from rlhub.dataset.summary import field_rows, overview
from rlhub.dataset.view import View

_HUB_LICENCES = (
    "apache-2.0",
    "bsd-3-clause",
    "cc-by-4.0",
    "cc-by-nc-4.0",
    "cc-by-nc-sa-4.0",
    "cc-by-sa-4.0",
    "cc0-1.0",
    "mit",
)


def _text(value: Any) -> str:
    """Text from data on one line, in which Markdown and HTML see only letters."""
    line = " ".join(str(value).encode(errors="replace").decode().split())
    return re.sub(r"[^\w ,.()'%=+-]|_|^[-+=]|(?<=www)\.", lambda found: f"&#{ord(found[0])};", line)


def _hub_licence(licence: str | None) -> str:
    if not licence or licence.startswith("unknown"):
        return "unknown"
    name = licence.partition(" (")[0].lower().replace(" ", "-")
    return name if name in _HUB_LICENCES else "other"


def _table(header: tuple[str, ...], rows: Any) -> str:
    lines = [header, ("---",) * len(header), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _meanings(view: View) -> list[str]:
    """The frame rate, the names of dimensions and the labels of categories, where the data has them."""
    lines = [f"There are {rate:g} steps a second."] if (rate := view.about.get("fps")) else []
    for key, space in leaf_spaces_of(view.about).items():
        if names := space.get("names"):
            lines.append(f"The dimensions of {dotted(key)} are {', '.join(names)}.")
        if labels := space.get("labels"):
            pairs = (f"{number} is {label}" for number, label in enumerate(labels, space["start"]))
            lines.append(f"In {dotted(key)}, {', '.join(pairs)}.")
    return lines


def dataset_card(view: View, repo: str, form: str = "zarr") -> str:
    """`form` is `zarr` or `store`."""
    about, is_zarr = view.about, form == "zarr"
    tag, option = "zarr" if is_zarr else "tensordict", "" if is_zarr else ", stream=True"
    sections = [
        f"---\nlicense: {_hub_licence(about['licence'])}\ntask_categories:\n- reinforcement-learning\n"
        f"tags:\n- offline-rl\n- rlhub\n- {tag}\nviewer: false\n---",
        f"# {_text(repo.partition('/')[2])}",
        _text(about["description"] or "An offline-RL dataset."),
        f'```python\nimport rlhub\n\ndataset = rlhub.load_dataset("hf://{repo}"{option})\n```',
        _table(("", ""), overview(view).items()),
        "## Fields",
        _table(("field", "a row for each", "type", "shape"), field_rows(view)),
        f"The files are {'plain zarr' if is_zarr else 'an rlhub store, which `rlhub.json` describes'}. "
        "Step i of episode e has the observation in row i + e of `observations`, and the "
        "next one in the row after it. `episodes/final_known` is false where the row after an episode's last step "
        "only repeats the one before.",
    ]
    if meanings := _meanings(view):
        sections += ["## What the numbers mean", "\n".join(f"- {_text(meaning)}" for meaning in meanings)]
    if about["notes"]:
        sections += ["## Notes", "\n".join(f"- {_text(note)}" for note in about["notes"])]
    if about["citation"]:
        sections += ["## Citation", _text(about["citation"])]
    return "\n\n".join(sections) + "\n"
