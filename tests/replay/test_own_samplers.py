"""A user's own sampler, and the layout of every sampler."""

import dataclasses
import itertools
import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rlhub
from rlhub.errors import UsageError
from rlhub.replay.buffer import with_seed
from rlhub.replay.sum_tree import Priorities
from rlhub.samplers import Epochs, Goals, Offsets, Prioritized, Sampler, Slices, Uniform, Weighted

from support.buffers import saved_and_loaded, take
from support.episodes import numbered_episodes
from support.gathers import Recent


class Given(Weighted):
    """No dataclass, and with an attribute whose `repr` has an address."""

    def __init__(self, weigh, *, label="", over=None):
        super().__init__(over=over)
        self.weigh, self.label = weigh, label

    def weights(self, dataset):
        return self.weigh(dataset)


@pytest.fixture
def ds(tmp_path):
    return rlhub.from_episodes(numbered_episodes(3, 5, 4, final_known=False), tmp_path / "store")


def shares(data, sampler, **options):
    buffer = rlhub.ReplayBuffer(data, 50_000, sampler=sampler, **options)
    batch = buffer.sample()
    assert "priority_weight" not in batch
    return np.bincount(batch["index"].reshape(50_000, -1)[:, 0], minlength=len(buffer.dataset)) / 50_000


def assert_in_proportion(found, weights):
    assert found == pytest.approx(np.divide(weights, np.sum(weights)), abs=0.007)
    assert ((found == 0) == np.equal(weights, 0)).all()


def test_steps_follow_their_weights_among_those_that_can_be_drawn(ds):
    assert_in_proportion(shares(ds, Recent(), keys="action"), range(1, 13))
    assert_in_proportion(shares(ds, Recent()), [1, 2, 0, 4, 5, 6, 7, 0, 9, 10, 11, 0])
    assert_in_proportion(shares(ds, Recent(over=Slices(4))), [0, 0, 0, 4, 5, 0, 0, 0, 9, 0, 0, 0])


@pytest.mark.parametrize(
    "weights",
    [[1, 0, 1], np.array([True, False, True]), torch.tensor([[2.0], [0], [2]], requires_grad=True), [1e308, 0, 1e308]],
    ids=["list", "mask", "column", "huge"],
)
def test_an_episodes_weight_goes_to_each_of_its_steps(ds, weights):
    assert_in_proportion(shares(ds, Given(lambda _: weights)), [1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0])


def test_the_extreme_random_numbers_draw_no_step_of_weight_zero():
    rng = np.random.default_rng(0)
    for _ in range(300):
        weights = rng.random(100) * (rng.random(100) < 0.1)
        weights[50] = 1
        items, _ = Priorities(100, weights).draw(np.array([0, np.nextafter(1, 0)]), beta=0)
        assert items.tolist() == np.flatnonzero(weights)[[0, -1]].tolist()


def test_mixed_datasets_keep_their_shares(ds):
    both = [ds.select([0]), ds.select([2])]
    assert_in_proportion(shares(both, Recent()), [1, 2, 0, 4, 5, 6, 0])
    assert_in_proportion(shares(both, Recent(), weights=[3, 1]), [1, 2, 0, 4 / 15, 5 / 15, 6 / 15, 0])
    with pytest.raises(UsageError, match="0 to every step that can be drawn from dataset 1"):
        rlhub.ReplayBuffer(both, sampler=Given(lambda _: [1, 0]), weights=[3, 1])


def test_all_seeds_share_one_answer(ds):
    asked = []
    buffer = rlhub.ReplayBuffer(ds, sampler=Given(lambda dataset: asked.append(dataset) or np.arange(1, 13)))
    assert (take(with_seed(buffer, 4), 2) == take(rlhub.ReplayBuffer(ds, sampler=Recent(), seed=4), 2)).all()
    assert asked == [buffer.dataset]


def test_a_state_holds_no_address_and_tells_settings_apart(ds):
    def buffer(label):
        return rlhub.ReplayBuffer(ds, 8, sampler=Given(lambda _: [1, 2, 3], label=label, over=Goals()))

    first, resumed = buffer("a"), buffer("a")
    take(first, 3)
    state = saved_and_loaded(first.state_dict())
    assert "0x" not in state["sampler"]
    resumed.load_state_dict(state)
    assert (take(first, 5) == take(resumed, 5)).all()
    with pytest.raises(UsageError, match="label='b'"):
        buffer("b").load_state_dict(state)


def doubled(batch):
    return batch.set("twice", 2 * batch["index"])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_workers_draw_by_the_weights_and_transform(ds):
    buffer = rlhub.ReplayBuffer(ds, 64, sampler=Given(lambda _: [0, 1, 0]), transform=doubled)
    batches = iter(DataLoader(buffer, None, num_workers=2, multiprocessing_context="fork"))
    first, second = next(batches), next(batches)
    assert set(first["twice"].tolist()) == set(second["twice"].tolist()) == {6, 8, 10, 12}
    assert first["index"].tolist() != second["index"].tolist()


@pytest.mark.parametrize(
    ("weights", "complaint"),
    [
        (None, "returned None. Return a number for each of the 12 steps, or of the 3 episodes"),
        (["a", "b", "c"], r"returned \['a'"),
        (1.0, r"the shape \(\)"),
        (np.ones(11), r"the shape \(11,\)"),
        (np.ones((12, 2)), r"the shape \(12, 2\)"),
        ([1, -1, 1], "gave -1.0 to episode 1"),
        ([1] * 11 + [np.nan], "gave nan to step 11"),
        ([np.inf, 1, 1], "gave inf to episode 0"),
        ([0] * 11 + [1], "gave 0 to every step that can be drawn"),
    ],
)
def test_wrong_weights(ds, weights, complaint):
    with pytest.raises(UsageError, match=f"Given.weights .*{complaint}"):
        rlhub.ReplayBuffer(ds, sampler=Given(lambda _: weights))


def test_wrong_classes(ds):
    class OfTheWrongBase(Sampler):
        pass

    class Unchecked(Recent):
        def __post_init__(self):
            pass

    for sampler in (OfTheWrongBase(), Recent):
        with pytest.raises(UsageError, match=r"instance of your own subclass of rlhub\.samplers\.Weighted"):
            rlhub.ReplayBuffer(ds, sampler=sampler)
    for make in (lambda: Recent(over=Epochs()), lambda: rlhub.ReplayBuffer(ds, sampler=Unchecked(over=32))):
        with pytest.raises(UsageError, match="over= takes Slices"):
            make()
    hidden = Given(len)
    hidden.weights = np.ones(12)
    with pytest.raises(UsageError, match="Rename the attribute"):
        rlhub.ReplayBuffer(ds, sampler=hidden)
    with pytest.raises(TypeError, match="weights"):
        Weighted()


class Choosing(Sampler):
    def __init__(self, rule, over=None):
        self._rule, self.over = rule, over

    def choose(self, draw):
        return self._rule(draw)


def test_a_sampler_of_ones_own_can_do_what_a_built_in_one_does(ds):
    class OwnEpochs(Uniform):
        def choose(self, draw):
            return draw.shuffled()

        def epoch_batches(self, size, batch_size):
            return -(-size // batch_size)

    class OwnPrioritized(Sampler):
        priority_scaling = (1e-8, 0.6)

        def choose(self, draw):
            return draw.weighted(beta=0.4)

    pairs = [
        (Choosing(lambda draw: draw.uniform(), over=Slices(2)), Slices(2)),
        (OwnEpochs().with_layout(Goals()), Epochs(over=Goals())),
        (OwnPrioritized(), Prioritized()),
    ]
    for (own, built_in), (data, weights) in itertools.product(pairs, [(ds, None), ([ds, ds.select([1])], [2, 1])]):
        found, expected = (rlhub.ReplayBuffer(data, 4, sampler=sampler, weights=weights) for sampler in (own, built_in))
        assert (take(found, 9) == take(expected, 9)).all()


def test_choose_gets_each_batch_its_position_and_the_index_of_the_valid_steps(ds):
    sampler = Choosing(lambda draw: np.full(draw.count, np.searchsorted(draw.index, draw.position % 9)))
    assert take(rlhub.ReplayBuffer(ds, 1, sampler=sampler), 9)["index"].tolist() == [0, 1, 3, 3, 4, 5, 6, 8, 8]


def test_the_random_numbers_of_a_draw_are_independent(ds):
    sampler = Choosing(lambda draw: np.where(draw.random() < 0.5, 0, draw.uniform()))
    assert_in_proportion(shares(ds, sampler, keys="action"), [13] + [1] * 11)


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        (lambda draw: draw.random(), r"Choosing.choose returned float64 of shape \(4,\)"),
        (lambda draw: [0], r"of shape \(1,\). Return draw.count \(4\) integers"),
        (lambda draw: [0, 1, 2, -1], "returned -1"),
        (lambda draw: [0, 1, 2, draw.size], "returned 9"),
        (lambda draw: draw.weighted(), "Subclass Weighted"),
    ],
)
def test_wrong_choices(ds, rule, complaint):
    with pytest.raises(UsageError, match=complaint):
        rlhub.ReplayBuffer(ds, 4, sampler=Choosing(rule)).sample()


def test_the_text_that_states_hold_of_goals_has_offsets_only_if_they_are_given():
    released = "Goals(current=0.2, future=0.5, final=0.0, random=0.3, geometric=None, rewards=(-1.0, 0.0))"
    assert repr(Goals()) == released
    rescaled = dataclasses.replace(Goals(offsets={"action": range(2)}), rewards=(0, 1))
    assert repr(rescaled).endswith("rewards=(0, 1), offsets={'action': (0, 1)})")


def test_a_goal_takes_no_offsets(ds):
    with pytest.raises(UsageError, match="A row has one goal"):
        rlhub.ReplayBuffer(ds, sampler=Goals(offsets={"goal": [0, 1]}))
    with pytest.raises(UsageError, match="offsets= takes whole numbers"):
        Goals(offsets=[0, 1])


@pytest.mark.parametrize("layout", [Slices(3), Offsets({"action": [0, 1]}), Goals()], ids=repr)
def test_every_sampler_has_a_layout_and_takes_another(layout):
    assert Uniform().layout is None
    assert layout.layout is Uniform().with_layout(layout) is Slices(9).with_layout(layout) is layout
    assert layout.with_layout(None) == Uniform()
    for sampler in (Epochs(drop_last=True), Prioritized(alpha=0.1), Recent(2)):
        changed = sampler.with_layout(layout)
        assert (sampler.layout, changed.layout) == (None, layout)
        assert changed == dataclasses.replace(sampler, over=layout)
        assert changed.with_layout(None) == sampler
    own = Given(len, label="kept").with_layout(layout)
    assert (own.label, own.layout) == ("kept", layout)
    with pytest.raises(UsageError, match="with_layout takes Slices"):
        layout.with_layout(Epochs())
