"""Each loss and miner against plain loops written from its paper's equation."""

import itertools
import math

import numpy as np
import pytest
import torch
from pytorch_metric_learning import losses as peer_losses
from scipy import stats
from torch.nn.functional import normalize

from lookalike import LookalikeError
from lookalike.objectives import losses
from lookalike.objectives.base import Relations
from lookalike.objectives.diva import Correlation, contrastive_estimation, reverse_gradient
from lookalike.objectives.losses import LOSSES
from lookalike.objectives.mined_loss import MinedLoss, build_own_loss
from lookalike.objectives.supervised import diversity_loss

LABELS = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2, 2, 3])
RELATIONS = Relations.of(LABELS)


def unit(count, dim, seed=0, pull=0.0):
    return normalize(torch.randn(count, dim, generator=torch.Generator().manual_seed(seed)) + pull)


def distance(a, b):
    return math.dist(a.tolist(), b.tolist())


def softplus(x):
    return math.log1p(math.exp(x))


def inverse_density(d, dim):
    d = max(d, 0.5)
    return 1 / (d ** (dim - 2) * (1 - d**2 / 4) ** ((dim - 3) / 2))


def rows_of(triplets):
    return torch.stack([triplets.anchors, triplets.positives, triplets.negatives], dim=1)[triplets.valid].tolist()


@pytest.mark.parametrize("name", ["contrastive", "triplet", "margin"])
def test_losses_on_triplets(name):
    x = normalize(unit(4, 6, seed=1)[LABELS] + 0.7 * unit(10, 6))
    triplets, loss = losses.uniform(x, RELATIONS), build_own_loss({"name": name}, 4)
    boundaries = [1.2, 0.9, 1.0, 1.4]
    if name == "margin":
        loss.boundaries.data = torch.tensor(boundaries)
    terms = []
    for a, p, n in rows_of(triplets):
        near, far, beta = distance(x[a], x[p]), distance(x[a], x[n]), boundaries[LABELS[a]]
        terms.append(
            {
                "contrastive": near + max(0, 1 - far),
                "triplet": max(0, near**2 - far**2 + 0.2),
                "margin": max(0, near - beta + 0.2) + max(0, beta - far + 0.2),
            }[name]
        )
    assert len(terms) == 9
    count = sum(term > 0 for term in terms) if name == "margin" else len(terms)
    assert loss(x, RELATIONS, triplets).item() == pytest.approx(sum(terms) / count, abs=1e-5)


def test_binomial_deviance():
    x = unit(10, 4)
    pairs = [(float(x[i] @ x[j]), LABELS[i] == LABELS[j]) for i in range(10) for j in range(10)]
    expected = np.mean([softplus(-2 * (s - 0.5)) for s, same in pairs if same])
    expected += np.mean([softplus(50 * (s - 0.5)) for s, same in pairs if not same])
    assert build_own_loss({"name": "binomial"}, 4)(x, RELATIONS).item() == pytest.approx(expected, rel=1e-5)


def test_diversity():
    groups = [unit(5, 4, seed, pull=0.8) for seed in range(3)]
    pairs = itertools.combinations(groups, 2)
    expected = sum(np.mean([softplus(50 * (float(a[n] @ b[n]) - 0.5)) for n in range(5)]) for a, b in pairs) / 2
    assert diversity_loss(groups).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("form", ["capped", "sum-to-1", None])
def test_dance_and_nce(form):
    anchors, keys, queue = unit(4, 6), unit(4, 6, 1), unit(12, 6, 2)
    terms = []
    for z, key in zip(anchors, keys, strict=True):
        weights = [inverse_density(distance(z, n), 6) * (distance(z, n) <= 1.4) for n in queue]
        weights = [min(1, w / np.mean(weights)) if form == "capped" else w / sum(weights) for w in weights]
        weights = weights if form else [1] * len(queue)
        positive = math.exp(z @ key / 0.1)
        negatives = sum(math.exp(w * z @ n / 0.1) for w, n in zip(weights, queue, strict=True))
        terms.append(-math.log(positive / (positive + negatives)))
    loss = contrastive_estimation(anchors, keys, queue, 0.1, form)
    assert loss.item() == pytest.approx(np.mean(terms), rel=1e-4)


@pytest.mark.parametrize(("dim", "temperature"), [(6, 0.1), (128, 0.01)])
def test_the_dance_of_the_published_runs_shares_each_negative_among_the_anchors(dim, temperature):
    anchors, keys, queue = unit(4, dim, pull=1), unit(4, dim, 1), unit(40, dim, 2)
    apart = np.array([[distance(z, n) for n in queue] for z in anchors])
    assert (apart > 1.4).all(axis=0).any() and ((apart <= 1.4).sum(axis=0) > 1).any()
    weights = np.vectorize(inverse_density)(apart, dim)
    weights = np.maximum(weights / weights.max() * (apart <= 1.4), 1e-45)
    weights /= weights.sum(axis=0)
    z, k, n = (part.double().numpy() for part in (anchors, keys, queue))
    positive, negatives = np.exp((z * k).sum(axis=1) / temperature), np.exp(weights * (z @ n.T) / temperature)
    expected = -np.log(positive / (positive + negatives.sum(axis=1))).mean()
    loss = contrastive_estimation(anchors, keys, queue, temperature, "over-batch")
    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_dance_costs_a_collapsed_embedding_as_much_as_guessing():
    same, apart = unit(1, 32).repeat(961, 1), unit(961, 32)
    collapsed, perfect = (contrastive_estimation(x[:1], x[:1], x[1:], 0.1, "capped") for x in (same, apart))
    assert collapsed.item() == pytest.approx(math.log(961), rel=1e-4)
    assert perfect < 0.3


def test_gradient_reversal_turns_the_sign_for_the_subspaces_but_not_for_the_mapping():
    x = torch.tensor([1.0, -2.0], requires_grad=True)
    reversed_x = reverse_gradient(x)
    (3 * reversed_x).sum().backward()
    assert (reversed_x.tolist(), x.grad.tolist()) == ([1, -2], [-3, -3])

    torch.manual_seed(0)
    correlation, a, b = Correlation(6, 5), unit(8, 6).requires_grad_(), unit(8, 5, 1).requires_grad_()
    before = correlation(a, b)
    mapped = normalize(correlation.mapping(b))
    expected = sum((a[n, i] * mapped[n, i]).item() ** 2 for n in range(8) for i in range(6)) / 48
    assert before.item() == pytest.approx(expected)
    (-before).backward()
    assert correlation(a - 0.1 * a.grad, b) < before
    assert correlation(a, b - 0.1 * b.grad) < before
    torch.optim.SGD(correlation.parameters(), lr=0.01).step()
    assert correlation(a, b) > before


def test_negatives_are_drawn_by_inverse_density_and_positives_evenly():
    x, draws = unit(10, 5, pull=0.5), 3000
    torch.manual_seed(0)
    drawn = [losses.distance_weighted(x, RELATIONS) for _ in range(draws)]
    for anchor in (0, 4):
        others = (LABELS[anchor] != LABELS).numpy()
        weights = np.array([inverse_density(distance(x[anchor], other), 5) for other in x])[others]
        counts = np.bincount([one.negatives[anchor] for one in drawn], minlength=10)
        assert counts[~others].sum() == 0
        assert stats.chisquare(counts[others], draws * weights / weights.sum()).pvalue > 0.01
        assert stats.chisquare(counts[others]).pvalue < 1e-6
    positives = np.bincount([one.positives[0] for one in drawn])
    assert positives[0] == 0
    assert stats.chisquare(positives[1:]).pvalue > 0.01


def test_one_close_negative_leaves_the_other_anchors_theirs_in_512_dimensions():
    x, labels = unit(32, 512), torch.arange(32) // 4
    x[4] = x[0]
    triplets = losses.distance_weighted(x, Relations.of(labels))
    assert triplets.valid.all()
    assert triplets.negatives[0] == 4
    assert (labels[triplets.negatives] != labels).all()


def test_semi_hard_takes_the_nearest_negative_beyond_the_positive():
    x = unit(10, 3)
    for a, p, n in rows_of(losses.semi_hard(x, RELATIONS)):
        negatives = {i: distance(x[a], x[i]) for i in range(10) if LABELS[i] != LABELS[a]}
        beyond = [i for i, d in negatives.items() if d > distance(x[a], x[p])]
        assert n == (min(beyond, key=negatives.get) if beyond else max(negatives, key=negatives.get))


@pytest.mark.parametrize("pull", [0, 2, 50], ids=["spread", "some too near", "collapsed"])
@pytest.mark.parametrize("sizes", [(4, 4, 4), (6, 3, 2, 1), (10, 2)])
def test_the_nearest_miner_pairs_all_positives_with_the_nearest_negatives_beyond_a_half(sizes, pull):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    x, count, expected = unit(12, 4, pull=pull), sum(size * (size - 1) for size in sizes) // 12, []
    for a in range(12):
        positives = [p for p in range(12) if p != a and labels[p] == labels[a]]
        others = sorted((distance(x[a], x[n]), n) for n in range(12) if labels[n] != labels[a])
        negatives = [n for d, n in others if d >= 0.5] + [n for d, n in others if d < 0.5]
        expected += [[a, p, n] for p, n in zip(positives, sorted(negatives[:count]), strict=False)]
    assert rows_of(losses.nearest(x, Relations.of(torch.from_numpy(labels)))) == expected


def test_shuffled_labels_give_any_image_as_the_positive_and_a_near_one_as_the_negative():
    x, relations, draws = unit(6, 5, pull=0.5), Relations.of(torch.arange(6) // 2), 1500
    torch.manual_seed(0)
    drawn = np.array([rows_of(losses.with_shuffled_labels(x, relations))[0] for _ in range(draws)])
    weights = {n: inverse_density(distance(x[0], x[n]), 5) for n in range(1, 6)}
    pairs = list(itertools.permutations(weights, 2))
    expected = [draws / 5 * weights[n] / (sum(weights.values()) - weights[p]) for p, n in pairs]
    counts = [(drawn == (0, p, n)).all(axis=1).sum() for p, n in pairs]
    assert stats.chisquare(counts, expected).pvalue > 0.01


def test_intra_class_triplets_with_repeats_pick_a_class_and_then_any_three_of_its_images():
    labels, x = torch.tensor([0, 0, 0, 1, 1, 2]), unit(6, 5)
    torch.manual_seed(0)
    drawn = [row for _ in range(500) for row in rows_of(losses.intra_class_with_repeats(x, Relations.of(labels)))]
    triplets = [(list(row), len(own)) for own in ([0, 1, 2], [3, 4], [5]) for row in itertools.product(own, repeat=3)]
    counts, expected = zip(*((drawn.count(row), 1000 / size**3) for row, size in triplets), strict=True)
    assert stats.chisquare(counts, expected).pvalue > 0.01


@pytest.mark.parametrize("seed", range(5))
def test_triplets_hold_the_classes_that_their_task_needs(seed):
    torch.manual_seed(seed)
    x, images = unit(10, 6, seed), torch.tensor([0, 1, 2, 3, 3, 4, 5, 6, 7, 8])
    for miner in losses.MINERS.values():
        rows = rows_of(miner(x, RELATIONS))
        assert [a for a, _, _ in rows] == list(range(9))
        assert all(a != p and LABELS[a] == LABELS[p] != LABELS[n] for a, p, n in rows)
    assert [len(set(LABELS[row].tolist())) for row in rows_of(losses.class_shared(x, RELATIONS))] == [3] * 10
    intra = rows_of(losses.intra_class(x, RELATIONS, images))
    assert [(len(set(LABELS[row].tolist())), len(set(images[row].tolist()))) for row in intra] == [(1, 3)] * 6


AWKWARD_BATCHES = {
    "one class": (unit(6, 8), [0] * 6),
    "no classmates": (unit(4, 8), [0, 1, 2, 3]),
    "duplicates": (unit(1, 8).repeat(6, 1), [0, 0, 0, 1, 1, 1]),
    "opposites": (torch.cat([unit(1, 8), -unit(1, 8)]).repeat(3, 1), [0, 0, 0, 1, 1, 1]),
}


@pytest.mark.parametrize("batch", AWKWARD_BATCHES)
@pytest.mark.parametrize("loss", [*LOSSES, "SupConLoss", "multi-similarity", "ProxyAnchorLoss", "capped", "over-batch"])
def test_awkward_batches_give_no_nan(loss, batch):
    x, labels = AWKWARD_BATCHES[batch]
    x = x.clone().requires_grad_()
    if loss in ("capped", "over-batch"):
        value = contrastive_estimation(x, x.detach(), torch.cat([x, -x]).detach(), 0.01, loss)
    else:
        miner = None if loss in ("binomial", "supcon") else {"name": "distance-weighted"}
        value = MinedLoss({"name": loss}, miner, 4, 8)(x, Relations.of(torch.tensor(labels)))
    value.backward()
    assert value.isfinite()
    assert x.grad.isfinite().all()


def test_the_supervised_contrastive_loss_is_the_peers():
    x, labels = unit(10, 6), torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 2, 3])
    ours = MinedLoss({"name": "supcon", "temperature": 0.2}, None, 4, 6)
    assert ours.is_own
    torch.testing.assert_close(ours(x, Relations.of(labels)), peer_losses.SupConLoss(temperature=0.2)(x, labels))


def test_a_peer_loss_takes_its_options_and_either_kind_of_miner():
    x = unit(10, 6)
    expected = peer_losses.MultiSimilarityLoss(alpha=3)(x, LABELS)
    assert MinedLoss({"name": "multi-similarity", "alpha": 3}, None, 4, 6)(x, RELATIONS) == expected
    assert MinedLoss({"name": "TripletMarginLoss"}, {"name": "distance-weighted"}, 4, 6)(x, RELATIONS) > 0
    assert MinedLoss({"name": "margin"}, {"name": "MultiSimilarityMiner", "epsilon": 0.2}, 4, 6)(x, RELATIONS) > 0
    assert [tuple(p.shape) for p in MinedLoss({"name": "ArcFaceLoss"}, None, 4, 6).parameters()] == [(6, 4)]


@pytest.mark.parametrize(
    ("loss", "miner", "cause"),
    [
        ({"name": "Tripplet"}, None, "Unknown loss"),
        ({"name": "SupConLoss", "heat": 1}, None, "temperature"),
        ({"name": "margin", "heat": 1}, None, "objective.loss.heat"),
        ({"name": "binomial"}, {"name": "random"}, "takes no miner"),
    ],
)
def test_a_wrong_loss_is_refused_with_the_choices(loss, miner, cause):
    with pytest.raises(LookalikeError, match=cause):
        MinedLoss(loss, miner, 4, 6)
