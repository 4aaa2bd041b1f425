"""Without its own idea, each paper's method is `single`. So a gap between them is the idea's, and not a fault's."""

import pytest
import torch
from helpers import history, network_for, weights

import lookalike
from lookalike.objectives.base import Relations
from lookalike.objectives.mined_loss import build_own_loss

LEARNED_MARGIN = {"objective.loss": {"name": "margin", "learn_boundary": True}, "objective.loss_rate": 0.01}


@pytest.mark.parametrize("settings", [{}, LEARNED_MARGIN], ids=["supcon", "margin"])
def test_diva_with_its_first_task_alone_trains_the_weights_of_single(settings, table, quick, tmp_path):
    settings = settings | {"budget.rounds": 2, "batch.classes": 4}
    for method, own in (("single", {}), ("diva", {"objective.tasks": ["discriminative"]})):
        lookalike.train(table, tmp_path / method, method=method, settings=settings | own, **quick | {"steps": 6})
    single, diva = ([past["loss"] for past in history(tmp_path / method)] for method in ("single", "diva"))
    assert diva == single
    torch.testing.assert_close(weights(tmp_path / "diva"), weights(tmp_path / "single"), rtol=0, atol=0)


@pytest.mark.parametrize("class_token", [False, True])
def test_one_group_that_attends_evenly_has_the_loss_and_gradients_of_single(class_token, tiny_dinov2):
    shared = {"views": {"image_size": 56}, "embedding": {"dim": 16, "subspaces": 1}}
    shared["backbone"] = {"name": str(tiny_dinov2), "class_token": class_token}
    single = network_for(shared | {"method": "single", "head": {"bias": False}}).trainable.train()
    grouping = network_for(shared | {"method": "a-grouping"}).trainable.train()
    state = {name.replace("head.projection", "head.values"): value for name, value in single.state_dict().items()}
    grouping.load_state_dict(grouping.state_dict() | state | {"head.queries": 0 * grouping.head.queries})

    torch.manual_seed(0)
    inputs, patches, relations = torch.randn(8, 17, 32), single.choose_patches(8), Relations.of(torch.arange(8) // 2)
    assert patches.shape == (8, 8)
    results = []
    for trainable in (single, grouping):
        loss = build_own_loss({"name": "supcon"}, 4)(trainable(inputs, patches).subspaces[0], relations)
        loss.backward()
        gradients = {name.replace("head.projection", "head.values"): p.grad for name, p in trainable.named_parameters()}
        results.append({name: gradients[name] for name in state} | {"loss": loss})
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
