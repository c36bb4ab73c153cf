import pytest
from rlhub.converters._common.field_names import endings, find_fields, other_names

from rlhub.errors import FormatError, UsageError


@pytest.mark.parametrize(
    "names",
    [
        "observations next_observations actions rewards terminals",
        "State NextState Action Reward Terminated",
        "OBS NEW_OBS ACTS REWS IS_TERMINAL",
        "obs obs2 act rew term",
        "s s' a r terminal",
        "observation next.observation action next.reward next.terminated",
        "obs next_state acs Reward(EUR) terminations",
    ],
)
def test_usual_names(names):
    fields = ("observation", "next_observation", "action", "reward", "terminated")
    assert find_fields(names.split()) == {field: [name] for field, name in zip(fields, names.split(), strict=True)}


@pytest.mark.parametrize("pattern", ["obs_{}", "Obs {}", "obs[{}]", "s{}", "state_feature_{}"])
def test_numbered_names_go_by_their_numbers(pattern):
    names = [pattern.format(number) for number in range(12)]
    assert find_fields(sorted(names)) == {"observation": names}


def test_next_members_follow_the_observations_order():
    fields = find_fields(["obs_x", "obs_y", "obs_y_next", "obs_x_next"])
    assert fields == {"observation": ["obs_x", "obs_y"], "next_observation": ["obs_x_next", "obs_y_next"]}


def test_look_alikes_are_left_over():
    names = ["obs", "state", "next_state", "action_prob", "episode_returns", "reward_total"]
    assert other_names(names, find_fields(names)) == names[1:]


@pytest.mark.parametrize("wanted", ["q1, q2", ["Q1", "Q2"], "q", "q*"])
def test_map_takes_lists_stems_and_patterns(wanted):
    fields = find_fields(["q1", "q2", "next_q1", "next_q2", "action", "d"], {"obs": wanted, "done": ""})
    assert fields == {"observation": ["q1", "q2"], "next_observation": ["next_q1", "next_q2"], "action": ["action"]}


@pytest.mark.parametrize(
    ("mapping", "error", "message"),
    [
        ({"action": "torqe"}, FormatError, "Did you mean torque"),
        ({"acton": "torque"}, UsageError, "Did you mean action"),
        ({"reward": "x,torque"}, UsageError, "takes one name"),
        ({"reward": 3}, UsageError, "needs a name"),
    ],
)
def test_bad_map(mapping, error, message):
    with pytest.raises(error, match=message):
        find_fields(["x", "torque"], mapping)


def test_done_supplies_the_flag_that_is_missing():
    def flags(*given):
        return [None if one is None else one.tolist() for one in endings(*given)]

    assert flags(None, None, [0, 1, 1]) == [[0, 1, 1], None]
    assert flags(None, [0, 0, 1], [0, 1, 1]) == [[0, 1, 0], [0, 0, 1]]
    assert flags([0, 1, 0], None, [0, 1, 1]) == [[0, 1, 0], [0, 0, 1]]
