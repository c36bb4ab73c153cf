"""What several families say in the same way."""

from rlhub.plugin import Origin

from .tables import optional_int

MIT_REPOSITORY = "MIT (the repository's licence, as the data states none)"
NO_LICENCE = "unknown (the data states none)"


def hub_url(repository: str, revision: str = "main") -> str:
    return f"https://huggingface.co/datasets/{repository}/resolve/{revision}"


def listed_file(url: str, row: dict[str, str]) -> Origin:
    """A file with the size and the digest in its table's row, where those are known."""
    return Origin(url, size=optional_int(row["bytes"]), sha256=row["sha256"] or None)
