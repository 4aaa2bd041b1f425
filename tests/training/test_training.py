import shutil
import tomllib

import numpy as np
import pytest
import torch
from helpers import SPLITTING, as_flags, history, weights

import lookalike
from lookalike.cache.images import ImageCache
from lookalike.data.split_file import read_split
from lookalike.networks.devices import choose_runtime
from lookalike.networks.feature_cache import FeatureCache, plain_views
from lookalike.networks.saving import load_network
from lookalike.objectives.supervised import ProxyObjective
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import FORMAT_VERSIONS
from lookalike.training import checkpoint, loop, trainer

ADSL = SPLITTING | {"method": "adsl"}


def interrupt_at(monkeypatch, checkpoints):
    """Ctrl-C just before that checkpoint would be written."""
    write, calls = checkpoint.write_checkpoint, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == checkpoints:
            raise KeyboardInterrupt
        write(*arguments)

    monkeypatch.setattr(checkpoint, "write_checkpoint", interrupted)


def test_training_learns(table, tmp_path):
    settings = {"backbone.neck": 0, "batch.classes": 4, "optimiser.rate": 3e-3, "budget.rounds": 1}
    options = {"backbone": "test_resnet", "pretrained": False, "stage": 2, "image_size": "48x64", "method": "single"}
    scores = []
    for steps in (1, 150):
        model = lookalike.train(table, tmp_path / str(steps), steps=steps, settings=settings, **options)
        samples = [s for s in read_split(tmp_path / str(steps) / "split.csv").cases if s.split == "train"]
        vectors = model.embed(s.path for s in samples)
        scores.append(lookalike.score(vectors, [s.label for s in samples], [s.group for s in samples])["map_at_r"])
    assert scores[1] > scores[0] + 0.15


@pytest.mark.parametrize("head", ["gate", "query"])
def test_the_config_repeats_a_timed_run_across_a_split(head, table, quick, tmp_path, stalling_validation):
    first = lookalike.train(table, tmp_path / "a", head=head, settings=ADSL, **quick | {"steps": 24, "minutes": 1})
    assert len(first.subspace_sizes) == 2
    assert [past["split"] for past in history(tmp_path / "a")] == [False, True] + [False] * 6
    assert "never split" not in (tmp_path / "a/lookalike-run.json").read_text()
    lookalike.train(out=tmp_path / "b", config=tmp_path / "a/config.toml")
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)
    assert (tmp_path / "a/config.toml").read_text() == (tmp_path / "b/config.toml").read_text()
    lookalike.train(out=tmp_path / "c", config=tmp_path / "a/config.toml", seed=1, steps=9)
    assert sum(past["steps"] for past in history(tmp_path / "c")) == 9
    assert (tmp_path / "a/split.csv").read_text() == (tmp_path / "c/split.csv").read_text()


@pytest.mark.parametrize(
    ("settings", "at"),
    [
        (ADSL, 3),
        (ADSL, 4),
        ({"method": "diva", "budget.rounds": 4}, 3),
        ({"method": "diva", "budget.rounds": 4, "objective.tasks": ["rotnet", "deepcluster", "instance"]}, 3),
        (ADSL | {"budget.refit": True}, 11),
    ],
)
def test_ctrl_c_keeps_a_checkpoint_from_which_the_same_model_follows(
    settings, at, table, quick, quick_flags, tmp_path, monkeypatch, command, stalling_validation
):
    lookalike.train(table, tmp_path / "whole", settings=settings, **quick)
    flags = as_flags(settings)
    interrupt_at(monkeypatch, at)
    stopped = command("train", table, "-o", tmp_path / "cut", *quick_flags, *flags)
    assert stopped.code == 130
    assert "--resume" in stopped.err
    command("evaluate", tmp_path / "cut").refused("no model yet")
    command("train", "-o", tmp_path / "cut", "--resume", "--seed", 5).refused("other settings", "seed")
    assert (
        "Continuing after step" in command("train", table, "-o", tmp_path / "cut", *quick_flags, *flags, "--resume").err
    )
    torch.testing.assert_close(weights(tmp_path / "whole"), weights(tmp_path / "cut"), rtol=0, atol=0)


@pytest.mark.parametrize("refit", [False, True])
def test_an_undone_split_survives_resuming_and_repeating(refit, table, quick, tmp_path, monkeypatch, capsys):
    def harmed_by_a_split(subspaces, labels, groups, weightings, counted):
        return dict.fromkeys(trainer._RECORDED, 0.5) | {"recall_at_1": 1 / len(subspaces)}, weightings[0]

    monkeypatch.setattr(trainer, "validate", harmed_by_a_split)
    options = quick | {"refit": refit, "settings": ADSL | {"schedule.recovery_rounds": None, "batch.classes": 4}}
    assert lookalike.train(table, tmp_path / "whole", **options).subspace_sizes == [32]
    assert " ".join(capsys.readouterr().err.split()).count("so that split was undone") == 1
    rounds = history(tmp_path / "whole")
    assert [len(past["sizes"]) for past in rounds] == [1, 1, 2, 2, 1, 1, 1, 1]
    assert [past["undone"] for past in rounds].index(True) == 3
    assert any(
        "split of the embedding was undone" in text for text in RunFolder(tmp_path / "whole").read_manifest().warnings
    )

    # The last checkpoint lies between the split and its undoing, in the refit if there is one.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 4 + 8 * refit)
        lookalike.train(out=tmp_path / "cut", config=tmp_path / "whole/config.toml")
    assert checkpoint.read_checkpoint(tmp_path / "cut/checkpoint.safetensors")["trainer"]["schedule"]["before_split"]
    lookalike.train(out=tmp_path / "cut", resume=True)
    torch.testing.assert_close(weights(tmp_path / "whole"), weights(tmp_path / "cut"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "said"),
    [({"schedule.patience": 5}, "no plateau"), ({"embedding.dim": 8}, "5 neurons on each side")],
)
def test_a_run_that_never_split_says_why(settings, said, table, quick, tmp_path, stalling_validation):
    lookalike.train(table, tmp_path, settings=ADSL | settings, **quick | {"dim": None})
    (warning,) = [text for text in RunFolder(tmp_path).read_manifest().warnings if "a single learner" in text]
    assert said in warning


def test_resuming_refuses_changed_images_by_name(table, quick, tmp_path, monkeypatch):
    data = shutil.copytree(table.parent, tmp_path / "data")
    interrupt_at(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        lookalike.train(data / table.name, tmp_path / "run", **quick)
    with (data / "images/case003a.png").open("ab") as image:
        image.write(b"\0")
    with pytest.raises(lookalike.LookalikeError, match=r"changed.*case003a"):
        lookalike.train(out=tmp_path / "run", resume=True)


def test_refit_replays_the_splits_on_train_and_val_and_never_sees_test(
    table, quick, tmp_path, monkeypatch, stalling_validation, command
):
    seen, training = [], FeatureCache.training
    monkeypatch.setattr(
        FeatureCache, "training", lambda self, rows, *more: seen.append(rows.ravel()) or training(self, rows, *more)
    )
    model = lookalike.train(table, tmp_path, refit=True, settings=ADSL, **quick)
    splits = np.array([sample.split for sample in read_split(tmp_path / "split.csv").cases])
    rounds = history(tmp_path)
    best = max(index for index, past in enumerate(rounds) if past["kept"])
    assert len(seen) == 12 + sum(past["steps"] for past in rounds[: best + 1])
    assert set(splits[np.concatenate(seen[:12])]) == {"train"}
    assert set(splits[np.concatenate(seen[12:])]) == {"train", "val"}
    assert len(model.subspace_sizes) == 2
    command("evaluate", tmp_path, "--on", "val").refused("refitted")


def test_the_best_round_is_kept_and_not_the_last(table, quick, tmp_path, monkeypatch):
    scores, seen = iter([0.2, 0.9, 0.5, 0.1]), []

    def scripted(subspaces, labels, groups, weightings, counted):
        seen.append(subspaces[0])
        return dict.fromkeys(["recall_at_1", "balanced_recall_at_1", "nmi"], next(scores)), [1.0]

    monkeypatch.setattr(trainer, "validate", scripted)
    model = lookalike.train(table, tmp_path, method="single", settings={"budget.rounds": 4}, **quick)
    vectors = model.embed(s.path for s in read_split(tmp_path / "split.csv").cases if s.split == "val")
    assert np.argmin([np.abs(vectors - validated).max() for validated in seen]) == 1


def test_rounds_share_the_time_that_is_left(monkeypatch):
    monkeypatch.setattr(loop.time, "monotonic", lambda: 100)
    plan = loop.BudgetSettings(steps=4000, rounds=4)
    assert loop.steps_of_next_round(plan, [], loop.Deadline(at=140, step_seconds=0.5, round_seconds=2)) == 16
    assert loop.steps_of_next_round(plan, [], loop.Deadline(at=1e9, step_seconds=0.5, round_seconds=2)) == 1000
    assert loop.steps_of_next_round(plan, [], loop.Deadline(at=0, step_seconds=0.5, round_seconds=2)) == 2


def test_a_budget_too_small_for_the_data_is_named_before_training(table, tiny_dinov2, tmp_path, command):
    outcome = command("train", table, "-o", tmp_path, "--backbone", tiny_dinov2, "--minutes", 0.0001)
    assert outcome.err.index("too few for 120 images") < outcome.err.index("Round 1")
    assert tomllib.loads((tmp_path / "config.toml").read_text())["views"]["image_size"] == [70, 98]


def test_cached_features_are_those_computed_live_and_are_computed_once(finished_run, table, tmp_path):
    network, cache, rows = load_network(finished_run / "model"), Cache(tmp_path), np.arange(6)
    paths = sorted((table.parent / "images").iterdir())[:6]
    inputs = FeatureCache(ImageCache(paths, network.views, cache), network.frozen, choose_runtime().exact(), cache)
    live = inputs.plain(rows)
    assert inputs.missing(plain_views(rows)) == 6
    inputs.store(plain_views(rows), "")
    assert inputs.missing(plain_views(rows)) == 0
    network.frozen.forward = None
    torch.testing.assert_close(inputs.plain(rows[::-1]), live.flip(0))


def test_training_and_loading_leave_the_callers_random_numbers_alone(table, quick, tmp_path):
    state = torch.get_rng_state()
    model = lookalike.train(table, tmp_path, minutes=1, **quick)
    model.segment.train(steps=2, encoder="none", settings={"width": 2})
    assert torch.equal(state, torch.get_rng_state())


def test_the_proxies_learn_at_the_loss_rate(table, quick, tmp_path):
    def proxies(name, **settings):
        lookalike.train(table, tmp_path / name, settings=settings | {"fall_back": False, "budget.rounds": 1}, **quick)
        return checkpoint.read_checkpoint(tmp_path / name / "checkpoint.safetensors")["trainer"]["objective"]["proxies"]

    held, usual, fast = (proxies(str(rate), **{"objective.loss_rate": rate}) for rate in (1e-12, 1e-3, 1e-2))
    assert torch.equal(usual, proxies("default"))
    assert (fast - held).norm() > 4 * (usual - held).norm() > 0


def test_a_checkpoint_from_when_the_proxies_had_no_group_resumes(table, quick, tmp_path, monkeypatch):
    settings = {"objective.loss_rate": 1e-3, "budget.rounds": 3, "fall_back": False}
    settings["optimiser.decay_norms_and_biases"] = True  # As in every run of 0.1.0.
    lookalike.train(table, tmp_path / "whole", settings=settings, **quick)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.delattr(ProxyObjective, "parameter_groups")
        patch.setitem(FORMAT_VERSIONS, "checkpoint", 1)
        interrupt_at(patch, 2)
        lookalike.train(table, tmp_path / "cut", settings=settings, **quick)
    lookalike.train(out=tmp_path / "cut", resume=True)
    whole, cut = (history(tmp_path / name) for name in ("whole", "cut"))
    assert [past["steps"] for past in cut] == [past["steps"] for past in whole]
    # The optimiser starts afresh, so the later rounds are close to those of the whole run, and not equal to them.
    assert [past["loss"] for past in cut] == pytest.approx([past["loss"] for past in whole], rel=0.1)
