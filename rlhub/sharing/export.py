"""`rlhub.export`."""

import os
import warnings

from rlhub.dataset.dataset import Dataset, view_of
from rlhub.errors import DataWarning, UsageError, check_flag, check_path, check_text, unknown_choice
from rlhub.sharing.d4rl import write_d4rl
from rlhub.sharing.lerobot import is_lerobot_export, write_lerobot
from rlhub.sharing.lerobot.options import Options
from rlhub.sharing.minari import is_minari, write_minari
from rlhub.sharing.torchrl import is_torchrl, write_torchrl
from rlhub.sharing.zarr import is_exchange, write_exchange
from rlhub.store.staging import new_file, new_store

FORMATS = ("zarr", "minari", "d4rl", "torchrl", "lerobot")
_IS_EXPORT = {"zarr": is_exchange, "minari": is_minari, "torchrl": is_torchrl, "lerobot": is_lerobot_export}


def checked_options(format: str, *, fps: float | None, task: str | None, codec: str | None) -> Options:
    if check_text("format", format) not in FORMATS:
        raise unknown_choice("export format", format, FORMATS)
    options = Options(fps=fps, task=task, codec=codec)
    if format != "lerobot" and (given := [name for name, value in vars(options).items() if value is not None]):
        raise UsageError(f'{given[0]}= is only for format="lerobot". Leave it out, or choose that format.')
    return options


def export(
    dataset: Dataset,
    out: str | os.PathLike[str],
    *,
    format: str = "zarr",
    overwrite: bool = False,
    fps: float | None = None,
    task: str | None = None,
    codec: str | None = None,
) -> list[str]:
    """Write a dataset in another format, whole or not at all.

    Args:
        dataset: The dataset or view to write.
        out: The folder to make, or for `d4rl` the HDF5 file.
        format: `zarr`, which is compressed and loses nothing, or `minari`, `d4rl`, `torchrl` or `lerobot`.
        overwrite: Replace an export of the same format.
        fps: For `lerobot`, the steps a second. By default the data's own.
        task: For `lerobot`, the task of every step. By default the data's own, such as `info.task`.
        codec: For `lerobot`, encode RGB cameras as `av1`, `h264` or `hevc`, which changes their values. By default
            the packets of `images="video"` are copied, and other frames are kept exactly, as image files.

    Returns:
        A sentence for each thing that the format could not hold. Each is also given as a `DataWarning`.

    Raises:
        UsageError: The format needs what the data lacks, such as rewards.
        StoreError: `out` exists, or cannot be written.
        DiskSpaceError: The disk is full.

    Example:
        >>> import rlhub
        >>> ds = rlhub.load_dataset("pendulum-mixed")
        >>> rlhub.export(ds.select([0, 1]), "pendulum.zarr")
        []
        >>> len(rlhub.load_dataset("pendulum.zarr"))
        400
    """
    options = checked_options(format, fps=fps, task=task, codec=codec)
    view, target = view_of(dataset, "export"), check_path("out", out).resolve()
    overwrite = check_flag("overwrite", overwrite)
    if format == "d4rl":
        with new_file(target, overwrite=overwrite) as file:
            losses = write_d4rl(view, file)
    else:
        with new_store(target, overwrite=overwrite, kind=f"a {format} export", is_of_kind=_IS_EXPORT[format]) as folder:
            if format == "minari":
                losses = write_minari(view, folder, target.name)
            elif format == "lerobot":
                losses = write_lerobot(view, folder, options)
            else:
                losses = (write_exchange if format == "zarr" else write_torchrl)(view, folder)
    for loss in losses:
        warnings.warn(loss, DataWarning, stacklevel=2)
    return losses
