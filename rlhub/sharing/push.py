"""`rlhub.push`: the exchange form or a store, and a card, on the Hugging Face Hub."""

import re
from dataclasses import replace

from rlhub.core.home import home
from rlhub.dataset.dataset import Dataset, view_behind, view_of
from rlhub.dataset.saving import write_to_publish
from rlhub.dataset.summary import size_line
from rlhub.errors import UsageError, check_flag, check_text, unknown_choice
from rlhub.fetch.addresses import check_online, full_url
from rlhub.sharing.card import dataset_card
from rlhub.sharing.zarr import write_exchange
from rlhub.store.staging import staging_folder

_WRITERS = {"zarr": write_exchange, "store": write_to_publish}


def checked_repo(repo: str) -> str:
    name = check_text("repo", repo).removeprefix("hf://").removeprefix("datasets/")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        raise UsageError(f"A repository is written owner/name, not {repo!r}.")
    return name


def check_form(name: str) -> None:
    if check_text("format", name) not in _WRITERS:
        raise unknown_choice("format to push", name, _WRITERS)


def licence_doubt(dataset: Dataset, stated: str | None) -> str | None:
    """Why the user should think before publishing this."""
    about = view_behind(dataset).about
    is_own = "made_by" in about["provenance"] and "view_of" not in about["provenance"]
    for licence in (about["licence"] or (stated if is_own else None), *filter(None, [stated])):
        if not licence or "unknown" in licence.lower():
            return "The data's licence is unknown, so you may have no right to pass it on."
        # Stores of ManiSkill's data may carry a remark on the simulator's licence, which is not the data's.
        if re.search(r"(?<![a-z])nc(?![a-z])|non[- ]?commercial", licence.lower().partition("(the simulator's")[0]):
            return f"The data's licence is non-commercial: {licence}."
    return None


def push(
    dataset: Dataset,
    repo: str,
    *,
    format: str = "zarr",
    private: bool = False,
    license: str | None = None,
    licence: str | None = None,
    yes: bool = False,
    overwrite: bool = False,
) -> str:
    """Upload a dataset to the Hugging Face Hub, with a dataset card.

    The token is the one of `hf auth login` or `HF_TOKEN`. A push of more than 100 files takes several commits, and
    loads only once the last is made. If it is interrupted, the same call finishes it.

    Args:
        dataset: The dataset or view to upload.
        repo: The repository, as `owner/name`. It is created if need be.
        format: `zarr` is compressed, and opens without rlhub. `store` can also be sampled with `stream=True`, and
            keeps frames as they are stored, video included.
        private: Create the repository as private. One that exists and is public is then refused.
        license: The licence of data that states none, such as `cc-by-4.0`.
        licence: Another spelling of `license`.
        yes: Upload although the licence is unknown or non-commercial.
        overwrite: Upload to a repository that holds something other than an rlhub dataset. Its card is replaced.

    Returns:
        The address of the last commit, `hf://owner/name@commit`, which `load_dataset` takes.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("my-episodes")  # doctest: +SKIP
        >>> address = rlhub.push(ds, "my-lab/reach", license="cc-by-4.0")  # doctest: +SKIP
    """
    view, repo = view_of(dataset, "push"), checked_repo(repo)
    check_form(format)
    private, yes, overwrite = map(check_flag, ("private", "yes", "overwrite"), (private, yes, overwrite))
    for name, text in (("license", license), ("licence", licence)):
        if text is not None:
            check_text(name, text)
    if license and licence and license != licence:
        raise UsageError(f"license={license!r} and licence={licence!r} are two spellings of one option. Give only one.")
    licence = licence or license
    own = view.about["licence"]
    if licence and own and licence != own and not own.startswith(("unknown", "none needed")):
        raise UsageError(f"The data has the licence {own}, which is not yours to change. Leave licence= out.")
    if (doubt := licence_doubt(dataset, licence)) and not yes:
        raise UsageError(f"{doubt} If it is yours, pass licence=. If you may share it all the same, pass yes=True.")
    view = replace(view, about=view.about | {"licence": licence or own})
    check_online(full_url(f"hf://{repo}", None).partition("/resolve/")[0])

    from rlhub.sharing.upload import Upload

    upload = Upload(repo)
    upload.prepare(private=private, overwrite=overwrite)
    with staging_folder(home() / "staging") as folder:
        _WRITERS[format](view, folder)
        (folder / "README.md").write_bytes(dataset_card(view, repo, format).encode())
        commit = upload.send(folder, f"Upload {size_line(view.size, len(view.lengths))}")
    return f"hf://{repo}@{commit}"
