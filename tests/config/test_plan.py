"""A plan is resolved once, and nothing edits it."""

import pickle

import pytest
from helpers import planned, summary
from pydantic import ValidationError

import lookalike
from lookalike import parts
from lookalike.config.recipes import METHODS
from lookalike.config.settings import read_config
from lookalike.settings import flatten

# They stay open by meaning: no window, no limit in that unit, or the usual rate and decay.
OPTIONAL = (
    "start_from",
    "data.",
    "views.window",
    "views.sections",
    "views.sequences",
    "budget.",
    "batch.images_per_case",
    "objective.miner",
    "objective.loss_rate",
    "head.query_decay",
)


@pytest.fixture
def tiny(tiny_dinov2):
    return {"backbone": {"name": str(tiny_dinov2)}}


@pytest.mark.parametrize("method", METHODS)
def test_nothing_stays_open_and_resolving_again_changes_nothing(method, tiny):
    plan = planned(tiny | {"method": method, "budget": {"steps": 50}}, summary("abc"))
    values = flatten(plan.config.model_dump())
    assert [key for key, value in values.items() if value is None and not key.startswith(OPTIONAL)] == []
    assert None not in (values["budget.steps"], values["budget.rounds"], values["budget.extra_views"])
    assert planned(plan.config.table(), summary("abc")) == plan


def test_a_plan_cannot_be_edited_even_after_a_journey_to_another_rank(tiny):
    plan = pickle.loads(pickle.dumps(planned(tiny)))
    assert plan == planned(tiny)
    with pytest.raises(ValidationError, match="frozen"):
        plan.config.budget.steps = 2
    with pytest.raises(ValidationError, match="frozen"):
        plan.network.backbone.stage = 1
    with pytest.raises(TypeError, match="frozen"):
        plan.config.objective["loss"]["temperature"] = 1


def test_a_users_part_may_still_write_to_its_own_options(table, quick, tmp_path):
    seen = []

    @parts.register_schedule("self-editing")
    class SelfEditing(parts.Schedule):
        class Options(parts.Settings):
            every: int | None = None

        def __init__(self, options, context):
            options.every = options.every or context.rounds
            seen.append((options.every, context.trainable.sizes))
            super().__init__(options, context)

    lookalike.train(table, tmp_path, method="single", schedule="self-editing", settings={"budget.rounds": 2}, **quick)
    assert seen == [(2, [32])]
    assert read_config(tmp_path / "config.toml").schedule == {"name": "self-editing"}


def test_a_users_objective_with_a_diversity_option_gets_equal_subspaces(tiny):
    @parts.register_objective("diverse")
    class Diverse(parts.Objective):
        class Options(parts.Settings):
            diversity: float = 0.1

    overrides = tiny | {"method": "single", "embedding": {"dim": 32, "subspaces": 3}}
    assert planned(overrides).network.first_sizes == [11, 11, 10]
    assert planned(overrides | {"objective": {"name": "diverse"}}).network.first_sizes == [10, 10, 10]
