import copy

import numpy as np
import pytest
import torch
from helpers import network_for
from torch.nn.functional import normalize

from lookalike.config.request import make_request
from lookalike.config.rules import choose_schedule_options
from lookalike.data.sampling import BatchSettings
from lookalike.objectives import Batch
from lookalike.schedules import SCHEDULES, Plateau, ScheduleContext, match_clusters, useful_neurons

RNG = np.random.default_rng(0)
LABELS = np.arange(60) % 3
# Two tight clusters: the first 30 images and the last 30.
FEATURES = np.repeat(np.eye(2), 30, axis=0) + RNG.normal(0, 0.01, (60, 2))


@pytest.fixture
def scheduled(tiny_dinov2):
    def make(name, subspaces=1, head="gate", class_token=False, **options):
        overrides = {"method": "adsl", "data": {"source": "."}, "views": {"image_size": 28}, "head": {"name": head}}
        overrides |= {"backbone": {"name": str(tiny_dinov2), "class_token": class_token}}
        trainable = network_for(overrides | {"embedding": {"dim": 40, "subspaces": subspaces}}, "abc").trainable
        context = ScheduleContext(
            trainable,
            torch.optim.Adam(trainable.parameters()),
            np.arange(60),
            LABELS,
            BatchSettings(),
            20,
            lambda rows: FEATURES[rows],
        )
        request = make_request(overrides | {"schedule": {"name": name, **options}})
        return SCHEDULES[name](choose_schedule_options(request, context.rounds), context)

    return make


def backward_through(trainable):
    output = trainable(torch.randn(6, 5, 32))
    output.raw.retain_grad()
    (output.joined() * torch.randn(6, 40)).sum().backward()
    return output


@pytest.mark.parametrize(("head", "class_token"), [("gate", False), ("query", True)])
def test_a_split_keeps_the_chosen_rows_with_their_optimiser_state(scheduled, head, class_token):
    context = scheduled("dynamic", subspaces=2, head=head, class_token=class_token).context
    trainable, optimiser = context.trainable, context.optimiser
    backward_through(trainable)
    optimiser.step()
    layers = [*trainable.head.row_layers(), *([trainable.class_projection] if class_token else [])]
    by_row = {parameter for layer in layers for parameter in layer.parameters()}

    def snapshot():
        return {
            p: [t.detach().clone() for t in (p, state["exp_avg"], state["exp_avg_sq"])]
            for p, state in optimiser.state.items()
        }

    before = snapshot()
    # In this order, moving the rows one by one would overwrite some before they are read.
    kept = torch.tensor([7, 0, 1, 19, 2, 3])
    trainable.split_remainder(kept, optimiser)

    assert trainable.sizes == [20, 6, 14]
    assert len(by_row) == 2
    for parameter, now in snapshot().items():
        for old, new in zip(before[parameter], now, strict=True):
            if parameter in by_row:
                assert torch.equal(new[:26], torch.cat([old[:20], old[20 + kept]]))
            else:
                assert torch.equal(new, old)
        if parameter in by_row:
            assert not any(fresh.equal(old) for fresh in now[0][26:] for old in before[parameter][0])
            assert not now[1][26:].any()
            assert not now[2][26:].any()
    assert [part.shape[1] for part in backward_through(trainable).subspaces] == [20, 6, 14]


def test_a_plateau_needs_patience_and_then_a_new_best():
    plateau, fired = Plateau(patience=2), []
    for index, score in enumerate([1, 2, 2, 1, 1, 1, 1, 3, 2, 2]):
        if plateau.update(index, score):
            fired.append(index)
            plateau.disarm()
    assert fired == [3, 9]


def test_neurons_are_kept_above_half_the_range_if_both_sides_have_five():
    scores = torch.tensor([3.0] * 6 + [9, 8, 7, 6.5, 6.1, 6])
    assert useful_neurons(scores, 0.5).tolist() == [6, 7, 8, 9, 10]
    assert useful_neurons(scores, 0.55) is None
    assert useful_neurons(torch.tensor([0.0] * 4 + [1] * 9), 0.5) is None
    assert useful_neurons(torch.ones(20), 0.5) is None


@pytest.mark.parametrize("order", ["abs-then-mean", "mean-then-abs", "random"])
def test_a_plateau_splits_by_the_neuron_score(scheduled, order):
    schedule = scheduled("dynamic", neuron_score=order, threshold=0.3, patience=1)
    trainable = schedule.context.trainable
    schedule.end_round(0, {"nmi": 0.5}, RNG)
    schedule.start_round(1, RNG)
    torch.manual_seed(0)
    output, target = trainable(torch.randn(6, 5, 32)), torch.randn(6, 40)
    output.raw.retain_grad()
    (output.subspaces[0] * target).sum().backward()
    schedule.after_backward(Batch(output, torch.zeros(6), torch.arange(6), learner=0))

    z = output.subspaces[0].detach().requires_grad_()
    (normalize(z) * target).sum().backward()
    effects = (z * z.grad).detach()
    scores = effects.mean(dim=0).abs() if order == "mean-then-abs" else effects.abs().mean(dim=0)
    expected = [
        i for i in scores.argsort(descending=True).tolist() if (scores[i] - scores.min()) / np.ptp(scores.numpy()) > 0.3
    ]
    rows = trainable.head.projection.weight.detach().clone()
    schedule.end_round(1, {"nmi": 0.4}, RNG)
    assert trainable.sizes == [len(expected), 40 - len(expected)]
    assert torch.equal(trainable.head.projection.weight[: len(expected)], rows[expected]) == (order != "random")


@pytest.mark.parametrize(("options", "rising"), [({}, True), ({"splitting": False}, False)])
def test_nothing_but_a_plateau_splits(scheduled, options, rising):
    schedule = scheduled("dynamic", threshold=0.3, **options)
    for index in range(20):
        schedule.start_round(index, RNG)
        schedule.after_backward(
            Batch(backward_through(schedule.context.trainable), torch.zeros(6), torch.arange(6), learner=0)
        )
        schedule.end_round(index, {"nmi": index / 20 if rising else 0.5}, RNG)
    assert schedule.context.trainable.sizes == [40]


def train_rounds(schedule, scores, first=0):
    """Returns the number of subspaces after each round."""
    trainable, optimiser, counts = schedule.context.trainable, schedule.context.optimiser, []
    for index, score in enumerate(scores, first):
        schedule.start_round(index, np.random.default_rng(index))
        torch.manual_seed(index)
        optimiser.zero_grad()
        output = backward_through(trainable)
        schedule.after_backward(Batch(output, torch.zeros(6), torch.arange(6), learner=len(trainable.sizes) - 1))
        optimiser.step()
        schedule.end_round(index, {"nmi": score}, RNG)
        counts.append(len(trainable.sizes))
    return counts


@pytest.mark.parametrize(
    ("options", "scores", "counts"),
    [
        ({}, [5, 4, 3, 3, 6, 5, 5], [1, 2, 2, 1, 1, 1, 1]),
        ({}, [5, 4, 3, 4, 1, 1, 1], [1, 2, 2, 2, 2, 2, 2]),
        ({}, [5, 4, 6, 5, 4, 4, 4], [1, 2, 2, 3, 3, 2, 2]),
        ({"recovery_rounds": 0}, [5, 4, 3, 3, 3], [1, 2, 2, 2, 2]),
        ({"recovery_rounds": 9, "fine_tune": 0.8}, [5, 4, 3, 3, 3], [1, 2, 2, 1, 1]),
    ],
    ids=["undone for good", "recovered", "only the second undone", "never undone", "undone before the fine-tuning"],
)
def test_a_split_is_undone_unless_the_score_recovers(scheduled, options, scores, counts):
    assert train_rounds(scheduled("dynamic", threshold=0.3, patience=1, **options), scores) == counts


def test_undoing_a_split_restores_the_weights_the_optimiser_and_the_clusters(scheduled):
    undone, unsplit = (scheduled("dynamic", threshold=0.3, patience=1, splitting=flag) for flag in (True, False))
    unsplit.context.trainable.load_state_dict(copy.deepcopy(undone.context.trainable.state_dict()))
    assert train_rounds(undone, [5, 4, 3, 3]) == [1, 2, 2, 1]
    train_rounds(unsplit, [5, 4])
    for schedule in (undone, unsplit):
        train_rounds(schedule, [4], first=4)
    torch.testing.assert_close(*(one.context.trainable.state_dict() for one in (undone, unsplit)), rtol=0, atol=0)
    np.testing.assert_array_equal(*(one.next_batch(1, np.random.default_rng(0)).rows for one in (undone, unsplit)))


def test_clusters_go_to_the_learner_that_had_their_images():
    learners = np.repeat([0, 1, 2], 4)
    # A rotation is not its own inverse, so matching the wrong way round would fail.
    assert match_clusters((learners + 1) % 3, learners, 3).tolist() == learners.tolist()
    grown = match_clusters(np.array([2, 2, 2, 0, 1, 1, 1, 1]), np.repeat([0, 1], 4), 3)
    assert grown.tolist() == [0, 0, 0, 2, 1, 1, 1, 1]


def test_learners_take_turns_on_their_own_cluster_and_then_join(scheduled):
    schedule = scheduled("clustered", subspaces=2, fine_tune=0.25)
    halves = {0: set(), 1: set()}
    for index in range(15):
        schedule.start_round(index, RNG)
        for step in range(2):
            spec = schedule.next_batch(step, RNG)
            halves[spec.learner] |= set(spec.rows // 30)
    assert sorted(map(list, halves.values())) == [[0], [1]]
    schedule.start_round(15, RNG)
    spec = schedule.next_batch(0, RNG)
    assert spec.joined
    assert set(spec.rows // 30) == {0, 1}
    assert (schedule.may_be_kept(14), schedule.may_be_kept(15)) == (False, True)


def test_of_many_images_a_changing_sample_is_clustered_and_each_learner_keeps_its_cluster(scheduled, monkeypatch):
    monkeypatch.setattr("lookalike.schedules._MOST_CLUSTERED", 30)
    schedule, seen = scheduled("clustered", subspaces=2, recluster_rounds=1), [set(), set()]
    for index in range(10):
        schedule.start_round(index, rng := np.random.default_rng(index))
        assert np.count_nonzero(schedule.state_dict()["learners"] >= 0) == 30
        for step in (0, 1):
            seen[step] |= set(schedule.next_batch(step, rng).rows.tolist())
    assert sorted(map(sorted, seen)) == [list(range(30)), list(range(30, 60))]
