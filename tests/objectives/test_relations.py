"""Losses and miners under findings and grades."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from lookalike.data.labels import Findings, Grades
from lookalike.objectives.base import Relations
from lookalike.objectives.losses import MINERS
from lookalike.objectives.mined_loss import MinedLoss, build_own_loss

TEXTS = ["a|b", "a", "a|b", "b|a?", "a|b?", "No Finding", "No Finding", "c", "b|c"]


def relations_of(kind, texts):
    classes = kind.classes(texts)
    return Relations.among(kind.numbered(texts, classes), len(classes), torch.as_tensor)


FINDINGS = relations_of(Findings(), TEXTS)
GRADES = relations_of(Grades(tuple("0123")), list("001122333"))


def embeddings(seed=0):
    return normalize(torch.randn(9, 5, generator=torch.Generator().manual_seed(seed)))


@pytest.mark.parametrize("relations", [FINDINGS, GRADES])
def test_supcon_ranks_by_relevance(relations):
    scores, terms = (embeddings() @ embeddings().T / 0.1).exp().tolist(), []
    for anchor, relevance in enumerate(relations.relevance.tolist()):
        others = [one for one in range(9) if one != anchor and relations.known[anchor, one]]
        rivals = {one: sum(scores[anchor][k] for k in others if relevance[k] <= relevance[one]) for one in others}
        total = sum(-relevance[one] * math.log(scores[anchor][one] / rivals[one]) for one in others)
        terms.append(total / max(1, sum(relevance[one] for one in others)))
    assert build_own_loss({"name": "supcon"}, 4)(embeddings(), relations).item() == pytest.approx(np.mean(terms), 1e-4)


@pytest.mark.parametrize("name", ["supcon", "binomial"])
def test_two_grades_are_two_classes(name):
    loss, two = build_own_loss({"name": name}, 2), relations_of(Grades(("0", "1")), list("000011111"))
    assert loss(embeddings(), two).item() == pytest.approx(loss(embeddings(), Relations.of(two.classes)).item(), 1e-5)


@pytest.mark.parametrize("miner", MINERS)
@pytest.mark.parametrize("relations", [FINDINGS, GRADES])
def test_a_positive_is_more_relevant_than_its_negative_and_neither_is_unknown(miner, relations):
    torch.manual_seed(0)
    for seed in range(20):
        found = MINERS[miner](embeddings(seed), relations)
        anchors, positives, negatives = (
            rows[found.valid] for rows in (found.anchors, found.positives, found.negatives)
        )
        assert set(anchors.tolist()) == set(range(9)) and (positives != anchors).all()
        assert (relations.relevance[anchors, positives] > relations.relevance[anchors, negatives]).all()
        assert relations.known[anchors, negatives].all()


def test_an_unknown_finding_has_no_gradient():
    logits = torch.zeros(9, 3, requires_grad=True)
    FINDINGS.loss_of(logits).backward()
    assert (logits.grad == 0).nonzero().tolist() == [[3, 0], [4, 1]]
    assert (logits.grad[0] < 0).tolist() == [True, True, False]


@pytest.mark.parametrize("name", ["supcon", "binomial", "margin", "triplet", "contrastive"])
def test_each_loss_puts_grades_in_their_order(name):
    torch.manual_seed(0)
    miner = None if name in ("supcon", "binomial") else {"name": "random"}
    loss, raw = MinedLoss({"name": name}, miner, 4, 5), embeddings().requires_grad_()
    optimiser = torch.optim.Adam([raw], 0.05)
    before = np.corrcoef((embeddings() @ embeddings().T).ravel(), GRADES.relevance.ravel())[0, 1]
    for _ in range(100):
        optimiser.zero_grad()
        loss(normalize(raw), GRADES).backward()
        optimiser.step()
    similarities = (normalize(raw) @ normalize(raw).T).detach()
    assert np.corrcoef(similarities.ravel(), GRADES.relevance.ravel())[0, 1] > max(0.6, before + 0.1)
