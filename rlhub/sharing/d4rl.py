"""D4RL's form: one HDF5 file of flat arrays, in which only the two flags end episodes."""

from pathlib import Path

from rlhub.core.episode import ACTION, FINAL_INFO, INFO, OBSERVATION
from rlhub.core.progress import progress_bar
from rlhub.core.wording import counted
from rlhub.dataset.gather import scan
from rlhub.dataset.saving import d4rl_names, d4rl_values
from rlhub.dataset.view import View
from rlhub.sharing.lossy import Hdf5Names, for_hdf5, note_description, require_actions_and_rewards


def write_d4rl(view: View, path: Path) -> list[str]:
    import h5py

    require_actions_and_rewards(view, "D4RL")
    losses: list[str] = []
    names, fields = Hdf5Names(losses), d4rl_names(view, transitions=False)
    fields |= {key: ("infos", *key[1:]) for key in view.keys_under(INFO)}
    inner_flags = 0
    with h5py.File(path, "w", locking=False) as file, progress_bar("Exporting", view.size, "step") as bar:
        for steps in scan(view, fields):
            for key, name in fields.items():
                values = for_hdf5(d4rl_values(steps, key), key)
                if not steps.index[0]:
                    file.create_dataset(names.of(name), (view.size, *values.shape[1:]), values.dtype)
                if values.size:
                    file[names.of(name)][steps.index[0] : steps.index[-1] + 1] = values
            inner_flags += int((steps.done & ~steps.last).sum())
            bar.update(len(steps.index))

    if inner_flags:
        losses.append(
            f"D4RL has only the flags to end episodes, and this data has {counted(inner_flags, 'flag')} inside one."
        )
    if view.final_known.any() and not view.final_known.all():
        losses.append("Some final observations are unknown, so next_observations, and the known ones, are left out.")
    if OBSERVATION not in view.columns or ACTION not in view.columns:
        losses.append("Nested fields became HDF5 groups. rlhub and h5py read those; D4RL's own loader does not.")
    if any(key[:1] == FINAL_INFO for key in view.episode_columns):
        losses.append("The infos that follow each episode's last step are left out.")
    note_description(view, "D4RL", losses)
    return losses
