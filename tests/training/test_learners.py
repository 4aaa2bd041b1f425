"""Added learners: joining them into one embedding, weighting them, and repeating or resuming their training."""

import copy
import csv
import json
import shutil

import numpy as np
import pytest
import torch
from helpers import planned, summary, weights
from PIL import Image
from test_export import pixels_of, session_of

import lookalike
from lookalike.api import opening
from lookalike.cache.run_data import open_run_data
from lookalike.config.settings import BudgetSettings, read_config
from lookalike.data.dataset import Case, Dataset
from lookalike.errors import LookalikeError
from lookalike.inference.graph import GraphBackend
from lookalike.inference.runtime import Graph, has_bfloat16
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.opening import graph_in
from lookalike.networks.pixels import ExactResizing
from lookalike.networks.saving import load_network, save_network
from lookalike.networks.tracing import Calling, to_onnx
from lookalike.report.plots import training_curves
from lookalike.settings import updated
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Round
from lookalike.storage.run_folder import RunFolder
from lookalike.training import learners, loop, trainer
from lookalike.training.loop import Deadline, steps_of_next_round

DECIDING = "recall_at_1", "balanced_recall_at_1", "nmi"


@pytest.fixture(scope="module")
def tiny_convnext(tmp_path_factory):
    import timm
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("weights") / "tiny-convnext"
    folder.mkdir()
    torch.manual_seed(0)
    save_file(timm.create_model("test_convnext").state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": "test_convnext"}))
    return folder


@pytest.fixture(scope="module")
def options(quick, tiny_convnext):
    more = {"image_size": "70x98", "steps": 20, "dim": 48, "learners": [str(tiny_convnext)] * 2}
    return quick | more | {"settings": {"fall_back": False}}


def only_the_second_helps(vectors, earlier, truth, groups, is_trained):
    metrics, weights = trainer.validate(vectors, truth, groups, [[0.25, 0.75] if len(earlier) == 1 else [*earlier, 0]])
    return metrics | dict.fromkeys(DECIDING, 0.985), weights


@pytest.fixture
def chosen_weights(monkeypatch):
    monkeypatch.setattr(learners, "weigh", only_the_second_helps)


@pytest.fixture(scope="module")
def run(table, options, tmp_path_factory):
    """A model of three learners, the last of which is dropped."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learners, "weigh", only_the_second_helps)
        patch.setattr(opening, "graph_in", graph_in)
        patch.setattr("lookalike.report.page.publish", lambda plot, stem: "")
        return lookalike.run(table, tmp_path_factory.mktemp("learners") / "run", **options).path


def test_the_similarity_is_the_weighted_mean_of_the_learners_similarities(run, pictures):
    network, model = load_network(run / "model"), lookalike.load(run)
    images = [network.views.reduce(Image.open(path).convert("RGB")) for path in pictures[::60]]
    pixels = torch.from_numpy(np.stack(list(map(network.views.evaluation_view, images))))
    added = network.learners[0]
    with torch.no_grad():
        first, appearance = network.output(network.frozen(pixels)).subspaces
        second = added.network(added.resized(pixels)).subspaces[0]
    cosines = [float(part[0] @ part[1]) for part in (first, second, appearance)]
    vectors = model.embed(pictures[::60])
    assert vectors[0] @ vectors[1] == pytest.approx(np.dot([0.75 * 0.25, 0.75 * 0.75, 0.25], cosines), abs=1e-4)
    assert (network.subspaces.sizes, network.subspaces.names) == ([24, 24], ["diagnosis", "appearance"])
    assert not vectors[:, 16:24].any() and len(network.learners) == 1
    assert network.description.cuts_between_learners == [8, 24]
    torch.testing.assert_close(model.module(pixels).detach(), torch.from_numpy(vectors), atol=1e-4, rtol=0)


def test_a_learner_sees_the_image_as_pillow_would_resize_it(pictures):
    resizing, image = ExactResizing((70, 98), (64, 96)), Image.open(pictures[0]).convert("RGB").resize((98, 70))
    resized = resizing(torch.from_numpy(np.array(image))[None])[0].float().numpy()
    # Pillow rounds after each axis, and its versions take the axes in different orders.
    errors = np.abs(resized - np.array(image.resize((96, 70)).resize((96, 64))))
    assert errors.max() <= 1 and errors.mean() < 0.01
    pixels = torch.from_numpy(np.array(image))[None].float().requires_grad_()
    (with_gradient := resizing(pixels)).sum().backward()
    assert (with_gradient[0].detach().numpy() == resized).all()
    assert pixels.grad.sum() == pytest.approx(resized.size, rel=1e-3)


def test_a_graph_resizes_for_a_learner_without_any_rounding_error():
    resizing = ExactResizing((70, 98), (64, 96))
    pixels = np.random.default_rng(0).integers(256, size=(2, 70, 98, 3), dtype=np.uint8)
    module = Calling(resizing, lambda pixels: (resizing(pixels),))
    graph = Graph(to_onnx(module, torch.from_numpy(pixels[:1]), ["resized"], any_batch=False).SerializeToString(), {})
    for precision in ["float32"] + ["bfloat16"] * has_bfloat16():
        np.testing.assert_array_equal(graph.run(pixels, 1, precision)[0], resizing(torch.from_numpy(pixels)))


def test_the_graph_holds_the_learners_and_explains_exactly(run, pictures):
    encoder = opening.open_encoder(run, "cpu")
    assert isinstance(encoder.backend, GraphBackend)
    eager = TorchEncoder(load_network(run / "model"))
    np.testing.assert_allclose(encoder.embed_files(pictures[:3]), eager.embed_files(pictures[:3]), atol=1e-4)
    model = lookalike.load(run)
    (first, second), why = model.embed(pictures[::60]), model.explain(*pictures[::60])
    assert [why.map_a.sum(), why.map_b.sum()] == pytest.approx([first @ second] * 2, abs=1e-4)
    assert why.map_a.shape == (2, 5, 7)


def test_learners_embed_a_runs_images_from_the_cached_features_as_from_the_files(run, tmp_path, monkeypatch):
    encoder, cache, rows = TorchEncoder(load_network(run / "model")), Cache(tmp_path), np.arange(0, 60, 7)
    dataset, images = open_run_data(RunFolder(run), encoder.views, cache, "train")
    from_files = encoder.embed_files([dataset.inputs()[row] for row in rows])
    monkeypatch.setattr(encoder.backend, "run", None)
    np.testing.assert_allclose(encoder.encode_rows(images, rows, cache).vectors, from_files, atol=1e-5)


def test_an_exported_file_and_a_shared_copy_hold_the_learners(run, pictures, command, tmp_path):
    model = lookalike.load(shutil.copytree(run, tmp_path / "run"))
    assert command("export", model.path, "-o", tmp_path / "a.onnx").code == 0
    session, views = session_of(tmp_path / "a.onnx"), opening.open_encoder(run, "cpu").views
    (exported,) = session.run(["embedding"], {"pixels": pixels_of(pictures[:3], views)})
    np.testing.assert_allclose(exported, model.embed(pictures[:3]), atol=1e-4)
    model.share(tmp_path / "copy")
    assert isinstance(opening.open_encoder(tmp_path / "copy", "cpu").backend, GraphBackend)
    ours, theirs = (each.predict(pictures[:3]).probabilities for each in (model, lookalike.load(tmp_path / "copy")))
    np.testing.assert_array_equal(ours, theirs)


def test_other_weights_make_another_model(run):
    network = load_network(run / "model")
    other, (kept, dropped) = copy.deepcopy(network), network.description.learners
    other.description = updated(other.description, learners=[updated(kept, weight=0.5), dropped])
    assert TorchEncoder(network).identity != TorchEncoder(other).identity


def test_the_records_name_the_learners_but_not_their_folder(run, tiny_convnext, tmp_path):
    with (run / "history.csv").open(encoding="utf-8-sig") as file:
        assert [row["learner"] for row in csv.DictReader(file)][-5:] == ["1", "2", "2", "3", "3"]
    card = (run / "model-card.md").read_text()
    assert "tiny-convnext" in card and "weights of 25% and 75%" in card
    for text in (card, (run / "report.html").read_text()):
        assert "The model joined 2 neural networks" in text and "on the validation set, and was left out" in text
    assert (
        str(tiny_convnext.parent)
        not in card + (run / "model/model.json").read_text() + (run / "report.html").read_text()
    )
    assert not RunFolder(run).learner_checkpoints.exists()
    save_network(load_network(run / "model"), tmp_path / "model")
    torch.testing.assert_close(weights(tmp_path), weights(run), rtol=0, atol=0)


def test_the_plot_shows_each_learner_and_their_joined_score(run):
    manifest = RunFolder(run).read_manifest()
    lines = training_curves(manifest.histories, manifest.joined, kept=2).axes[1].lines
    drawn = {line.get_label(): list(line.get_ydata()) for line in lines}
    for number, history in enumerate(manifest.histories, 1):
        scores = [np.mean([past.metrics[name] for name in DECIDING]) for past in history]
        assert drawn[f"Network {number}"] == pytest.approx(100 * np.array(scores))
    joined = 100 * np.mean([manifest.joined[name] for name in DECIDING])
    assert number == 3 and drawn[f"Joined model: {joined:.1f}"] == pytest.approx([joined] * 2)
    assert [line.get_label() for line in lines].count("Checkpoint kept") == 2


def test_the_config_repeats_all_learners(run, chosen_weights, tmp_path):
    lookalike.train(out=tmp_path, config=run / "config.toml")
    torch.testing.assert_close(weights(tmp_path), weights(run), rtol=0, atol=0)
    assert read_config(tmp_path / "config.toml") == read_config(run / "config.toml")


@pytest.mark.parametrize("refit", [False, True])
def test_a_training_that_stops_in_an_added_learner_resumes_there(refit, table, options, tmp_path, monkeypatch):
    options = options | {"refit": refit, "learners": options["learners"][:1]}
    lookalike.train(table, tmp_path / "whole", **options)
    step, taken = trainer.Trainer._step, []

    def failing(self, number, rng):
        is_added = self.budget.live_views
        taken.append(is_added)
        if is_added and bool(self.replay) == refit and number == (5 if refit else 15) and stops:
            raise KeyboardInterrupt
        return step(self, number, rng)

    monkeypatch.setattr(trainer.Trainer, "_step", failing)
    stops = True
    with pytest.raises(KeyboardInterrupt):
        lookalike.train(table, tmp_path / "cut", **options)
    stops, taken = False, []
    lookalike.train(table, tmp_path / "cut", resume=True, **options)
    assert taken and all(taken)
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)
    cut, whole = (RunFolder(tmp_path / name).read_manifest().joined for name in ("cut", "whole"))
    assert cut == whole


@pytest.mark.parametrize("is_named", [False, True])
def test_start_from_continues_each_learner(run, table, options, is_named, chosen_weights, tmp_path):
    """Unless its folder is named, the backbone of the dropped learner cannot be found."""
    named = {"learners": options["learners"]} if is_named else {}
    lookalike.train(table, tmp_path, start_from=run, steps=1, learning_rate=1e-9, **named)
    before, after = (load_network(path / "model").learners[0].network for path in (run, tmp_path))
    torch.testing.assert_close(dict(after.named_parameters()), dict(before.named_parameters()), rtol=0, atol=1e-6)


def test_start_from_keeps_the_learners_dimensions_after_an_earlier_one_has_lost_a_learner(run, tmp_path):
    """The first --start-from leaves out a dropped learner, so appearance has more dimensions than the others."""
    network = load_network(run / "model")
    network.add_learners(network.description.learners[:1], [network.learners[0].network])
    save_network(network, tmp_path / "model")
    assert network.subspaces.sizes == [16, 24]
    plan = planned({"start_from": str(tmp_path / "model"), "data": {"source": str(tmp_path)}})
    assert [part.network.first_sizes for part in (plan, *plan.learners)] == [[8], [8]]


def test_validation_drops_a_learner_that_adds_nothing_and_weights_one_that_helps():
    rng, classes = np.random.default_rng(0), np.arange(300) % 3
    dataset = Dataset([Case(f"{row}.png", str(label)) for row, label in enumerate(classes)])

    def learner(signal):
        vectors = signal * np.eye(8)[classes] + rng.normal(size=(300, 8))
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)

    def chosen(*parts):
        return learners.weigh(list(parts), [1.0], dataset.numbered(), np.arange(300), True)[1]

    assert chosen(learner(2.5), learner(0)) == [1, 0]
    assert chosen(learner(2), learner(2))[1] in (0.5, 0.75)
    assert chosen(learner(0), learner(2.5)) == [0.25, 0.75]


@pytest.mark.parametrize(
    ("cases", "is_trained", "is_kept"), [(120, True, True), (6000, True, False), (120, False, False)]
)
def test_a_learner_that_adds_nothing_is_kept_only_if_it_trained_well_and_validation_is_small(
    cases, is_trained, is_kept
):
    classes = np.arange(cases) % 3
    truth = Dataset([Case(f"{row}.png", str(label)) for row, label in enumerate(classes)]).numbered()
    vectors = 2 * np.eye(8)[classes] + np.random.default_rng(0).normal(size=(cases, 8))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    assert bool(learners.weigh([vectors, vectors], [1.0], truth, np.arange(cases), is_trained)[1][1]) == is_kept


def test_a_learner_that_lowers_the_score_is_the_last(table, options, tmp_path, monkeypatch):
    def kept_at_a_loss(*arguments):
        metrics, weights = only_the_second_helps(*arguments)
        return metrics | dict.fromkeys(DECIDING, 0.0), weights

    monkeypatch.setattr(learners, "weigh", kept_at_a_loss)
    lookalike.train(table, tmp_path, **options | {"steps": 2})
    assert load_network(tmp_path / "model").description.learner_weights == [0.25, 0.75, 0]
    assert len(RunFolder(tmp_path).read_manifest().learner_histories) == 1


def test_no_learner_is_added_to_a_perfect_model(table, options, tmp_path, monkeypatch):
    monkeypatch.setattr(learners, "validation_score", lambda metrics: 1.0)
    lookalike.train(table, tmp_path, **options | {"steps": 2})
    assert load_network(tmp_path / "model").description.learner_weights == [1, 0, 0]
    assert not RunFolder(tmp_path).read_manifest().learner_histories


def test_a_training_stops_when_validation_falls_and_its_config_repeats_that(table, quick, tmp_path, monkeypatch):
    def scripted(*arguments):
        score = next(scores)
        return dict.fromkeys(("recall_at_1", "balanced_recall_at_1", "nmi", "map_at_r"), score), [1.0]

    monkeypatch.setattr(trainer, "validate", scripted)
    # The third round is within the noise of the second, and the next two are clearly worse.
    script, settings = [0.3, 0.8, 0.78, 0.4, 0.4, 0.9], {"fall_back": False, "budget.rounds": 6}
    scores = iter(script)
    lookalike.train(table, tmp_path / "first", settings=settings, **quick)
    assert [past.kept for past in RunFolder(tmp_path / "first").read_manifest().history] == [1, 1, 1, 0, 0]
    scores = iter(script)
    lookalike.train(out=tmp_path / "again", config=tmp_path / "first/config.toml")
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tmp_path / "first"), rtol=0, atol=0)


def test_images_grow_and_the_deadline_allows_for_their_cost(monkeypatch):
    budget = BudgetSettings(steps=10_000, rounds=5, first_image_scale=0.7)
    assert [budget.image_scale(number) for number in range(5)] == pytest.approx([0.7, 0.8, 0.9, 1, 1])
    now, done = 0.0, []
    monkeypatch.setattr(loop.time, "monotonic", lambda: now)
    for number in range(5):
        steps = steps_of_next_round(budget, done, Deadline(400, step_seconds=1, round_seconds=2))
        seconds = steps * budget.image_scale(number) ** 2
        done.append(Round(steps=steps, loss=0, metrics={}, kept=True, step_seconds=seconds, other_seconds=2))
        now += seconds + 2
    assert 398 <= now <= 400 and np.ptp([past.steps for past in done]) <= 3


def test_a_learner_trains_on_growing_views(table, options, tmp_path, monkeypatch):
    sizes, classes_in_half, forward = [], [], trainer.Stepper.backward

    def watched(self, spec, drawn, rng):
        sizes.append(tuple(drawn.inputs.shape[2:]))
        classes_in_half.append(len(set(self._labels.numbers[spec.rows[:16]])))
        return forward(self, spec, drawn, rng)

    monkeypatch.setattr(trainer.Stepper, "backward", watched)
    lookalike.train(table, tmp_path, **options | {"learners": options["learners"][:1]})
    assert sizes[-20:] == [(16, 16)] * 10 + [(16, 24)] * 10  # The frozen stage has a stride of 4.
    assert np.mean(classes_in_half[-20:]) > 3.5  # Each of two GPUs would standardise over all four classes.


@pytest.mark.parametrize("asked", [{"method": "adsl"}, {"embedding": {"subspaces": 2}}, {"method": "untrained"}])
def test_learners_need_a_single_trained_subspace(asked, tiny_dinov2, tiny_convnext):
    with pytest.raises(LookalikeError, match="--learners none"):
        planned({"backbone": {"name": str(tiny_dinov2)}, "learners": str(tiny_convnext)} | asked, summary())


def test_an_unknown_setting_of_a_learner_lists_the_known_ones(tiny_dinov2):
    with pytest.raises(LookalikeError, match=r"learners\.0\.speed\. Choose from: backbone, rate"):
        planned({"learners": [{"backbone": "x", "speed": 1}]})


def test_cases_of_many_images_train_the_first_learner_alone(studies_run, options, tmp_path, capsys):
    studies = shutil.copytree(studies_run.parent / "studies", tmp_path / "studies")
    lookalike.train(studies, tmp_path / "run", **options | {"image_size": 28, "steps": 2})
    assert "Only the first learner is trained" in " ".join(capsys.readouterr().err.split())
    assert not load_network(tmp_path / "run/model").description.learners
