import csv
import shutil

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lookalike
from lookalike.data.labels import Classes, Findings, Grades
from lookalike.data.split_file import read_split
from lookalike.inference.encoded import Encoded
from lookalike.metrics.probes import fit_probe, logits_of
from lookalike.prediction.predictor import Predictor
from lookalike.server.app import create_app
from lookalike.server.serving import open_service


def cases(count, rng, memorised=False):
    labels = rng.choice(3, count, p=[0.7, 0.2, 0.1])
    vectors = np.eye(3)[labels] + rng.normal(size=(count, 3)) * (0.05 if memorised else 0.6)
    return Encoded(vectors, np.eye(3, 5)[labels] + rng.normal(size=(count, 5))), labels


@pytest.mark.parametrize("classes", [2, 3])
def test_a_probe_is_scikit_learns(classes):
    encoded, labels = cases(300, np.random.default_rng(0))
    features, labels = 5 * encoded.appearances + 3, labels % classes
    probe = fit_probe(features, labels, features[:0], labels[:0])
    theirs = make_pipeline(StandardScaler(), LogisticRegression(C=0.01)).fit(features, labels).predict_proba(features)
    np.testing.assert_allclose(softmax(logits_of(probe, features), axis=1), theirs, atol=1e-6)


def test_a_learner_that_memorised_its_images_does_not_drown_out_a_better_one():
    def learners(noises):
        labels = rng.choice(3, 3000)
        vectors = np.hstack([np.eye(3)[labels] + noise * rng.normal(size=(3000, 3)) for noise in noises])
        return Encoded(vectors, rng.normal(size=(3000, 5))), labels

    rng = np.random.default_rng(0)
    train, val, (new, labels) = learners([0.05, 0.4]), learners([1.5, 0.4]), learners([1.5, 0.4])
    best = (new.vectors[:, 3:].argmax(axis=1) == labels).mean()
    joint, apart = (Predictor.fit(*train, *val, np.arange(3000), kind=Classes(), cuts=cuts) for cuts in ([], [3]))
    assert (joint.answer(new, list("abc"), 0.9).probabilities.argmax(axis=1) == labels).mean() < best - 0.1
    assert (apart.answer(new, list("abc"), 0.9).probabilities.argmax(axis=1) == labels).mean() > best - 0.02


def test_a_model_that_memorised_its_images_is_calibrated_and_covers_each_class():
    rng = np.random.default_rng(0)
    predictor = Predictor.fit(*cases(3000, rng, memorised=True), *cases(3000, rng), np.arange(3000), kind=Classes())
    new, labels = cases(5000, rng)
    answer = predictor.answer(new, list("abc"), 0.9)
    known = ~answer.unfamiliar
    assert 0.002 < answer.unfamiliar.mean() < 0.02
    top, right = answer.probabilities[known].max(axis=1), answer.probabilities[known].argmax(axis=1) == labels[known]
    assert right.mean() > 0.8 and abs(top.mean() - right.mean()) < 0.02
    listed = np.array([[name in own for name in "abc"] for own in answer.differential])
    coverage = [listed[labels == label, label].mean() for label in range(3)]
    # A common class is covered more often than asked, since it stays wherever its probability is 10% or more.
    assert min(coverage) > 0.86 and coverage[2] < 0.97 and listed[answer.probabilities >= 0.1].all()
    assert np.mean(list(map(len, answer.differential))) < 1.6


@pytest.mark.parametrize("kind", [Classes(), Findings(), Grades(("a", "b", "c"))])
@pytest.mark.parametrize(("level", "kept"), [(0.9, "abc"), (0.8, "ab"), (0.5, "a")])
def test_a_class_is_never_ruled_out_at_one_minus_the_level(kind, level, kept):
    """Every validation image had 99% for its class, so the conformal thresholds alone would rule out all but one."""
    probabilities = np.array([[0.55, 0.34, 0.11]])
    logits = np.log(probabilities / (1 - probabilities if kind == Findings() else 1))
    probe, labels = np.vstack([np.zeros((2, 3)), logits]), np.arange(300) % 3
    predictor = Predictor(probe, np.full(300, 0.99), labels, np.arange(300), 300, None, 300)
    answer = predictor.answer(Encoded(np.ones((1, 1)), np.ones((1, 1))), list("abc"), level, kind)
    assert answer.differential == [list(kept)]


def test_the_command_python_and_the_server_agree(own_run, table, pictures, tmp_path, command):
    outcome = command("predict", own_run, table, "-o", tmp_path / "a.csv", "--level", 0.6, "--json")
    model = lookalike.load(own_run)
    answer, rows = model.predict(pictures, level=0.6), outcome.json()
    with (tmp_path / "a.csv").open() as file:
        written = list(csv.DictReader(file))
    columns = [f"p_{name}" for name in model.classes]
    assert list(written[0]) == ["path", "predicted", *columns, "differential", "unfamiliar"]
    np.testing.assert_allclose(
        [[float(row[key]) for key in columns] for row in written], answer.probabilities, atol=1e-4
    )
    assert (
        [row["differential"].split("|") for row in written]
        == [row["differential"] for row in rows]
        == answer.differential
    )
    # At the default level every class would be too rare to be ruled out.
    assert "calibrated on 16" in outcome.err and "can never be ruled out" not in outcome.err
    alarm, basis = answer.notes  # The tiny model predicts no better than a constant.
    assert alarm.startswith("Do not rely") and "calibrated on 16" in basis
    client = TestClient(create_app(open_service(own_run), None), base_url="http://localhost")
    served = client.post("/api/predict?level=0.6", content=pictures[0].read_bytes()).json()
    assert list(served["probabilities"].values()) == pytest.approx(answer.probabilities[0], abs=1e-4)
    assert (served["differential"], served["notes"]) == (answer.differential[0], answer.notes)
    assert client.post("/api/predict?level=90", content=pictures[0].read_bytes()).status_code == 400
    command("predict", own_run, table, "-o", tmp_path / "a.csv").refused("--overwrite")
    command("predict", own_run, table, "-o", table, "--overwrite").refused("tables that are read")
    alone = lookalike.load(shutil.copytree(own_run / "model", tmp_path / "alone"))
    np.testing.assert_allclose(alone.predict(pictures[0]).probabilities[0], answer.probabilities[0], atol=1e-4)
    assert alone.predict([]).probabilities.shape == (0, 4)


def test_too_few_validation_images_rule_nothing_out_and_an_odd_image_gets_no_answer(finished_run, pictures, tmp_path):
    Image.fromarray(np.zeros((72, 96, 3), np.uint8)).save(tmp_path / "a.png")
    model = lookalike.load(finished_run)
    answer = model.predict([*pictures[:20], tmp_path / "a.png"])
    assert all(sorted(own) == model.classes for own in answer.differential)
    alarm, _, too_rare = answer.notes
    assert alarm.startswith("Do not rely") and too_rare.startswith(f"The classes {model.classes[0]}, ")
    assert "can never be ruled out, because each has fewer than 9 validation " in too_rare
    assert (answer.unfamiliar[-1], answer.predicted[-1], answer.probabilities[-1].tolist()) == (True, None, [0.25] * 4)
    assert answer.unfamiliar.mean() < 0.5
    assert len(model.predict(tmp_path / "a.png", level=0.5).differential[0]) == 4


@pytest.mark.parametrize("options", [{"refit": True}, {"unseen_classes": True}])
def test_without_unseen_validation_images_it_says_that_it_is_not_calibrated(options, table, quick, pictures, tmp_path):
    source = table
    if "unseen_classes" in options:
        source = tmp_path / "classes"
        for number, picture in enumerate(pictures):
            (source / f"c{number % 10}").mkdir(parents=True, exist_ok=True)
            shutil.copy(picture, source / f"c{number % 10}")
    model = lookalike.train(source, tmp_path / "run", method="single", **options, **quick)
    with pytest.raises(lookalike.LookalikeError, match="no predictor yet"):
        lookalike.load(tmp_path / "run/model").predict(pictures[0])
    model.index(table)
    answer = model.predict(pictures[0], level=0.5)
    assert "not calibrated" in answer.notes[0] and len(answer.differential[0]) == len(model.classes)
    assert ("never learned, and cannot name: dotted" in answer.notes[-1]) == ("unseen_classes" in options)
    Image.fromarray(np.zeros((72, 96, 3), np.uint8)).save(tmp_path / "black.png")
    assert model.predict(tmp_path / "black.png").predicted == [None]


def test_validation_images_that_leak_calibrate_nothing(finished_run, quick, pictures, tmp_path):
    samples = read_split(finished_run / "split.csv").cases
    leaking = next(one for one in samples if one.split == "train")
    with (table := tmp_path / "leaky.csv").open("w", newline="") as file:
        rows = [(one.path, one.label, one.group, "val" if one is leaking else one.split) for one in samples]
        csv.writer(file).writerows([("path", "label", "group", "split"), *rows])
    notes = lookalike.train(table, tmp_path / "run", **quick).predict(pictures[0]).notes
    (basis,) = [note for note in notes if "rests on" in note]
    assert "calibrated on 16 " in basis


def test_search_gives_the_nearest_of_each_class_and_keeps_its_vote(finished_run, pictures, command):
    model, query = lookalike.load(finished_run), pictures[7]
    plain, rows = (
        model.search(query, 2),
        command("search", finished_run, query, "-k", 2, "--each-class", "--json").json(),
    )
    answer = model.predict(query)
    expected = [one["path"] for name in answer.differential[0] for one in model.search(query, 2, where=f"label={name}")]
    assert [row["path"] for row in rows] == expected
    assert {(row["vote"], row["vote_share"]) for row in rows} == {(plain[0]["vote"], plain[0]["vote_share"])}
    assert rows[0]["probability"] == pytest.approx(answer.probabilities.max(), abs=1e-5)
    client = TestClient(create_app(open_service(finished_run), None), base_url="http://127.0.0.1")
    served = client.post("/api/search?k=2&each_class=true", content=query.read_bytes()).json()
    assert [one["probability"] for one in served["neighbours"]] == pytest.approx([row["probability"] for row in rows])
    assert served["notes"] == answer.notes


def test_a_gallery_image_leaves_out_its_own_group_under_any_name(finished_run, tmp_path, command):
    samples = read_split(finished_run / "split.csv").cases
    trained, tested = (next(one for one in samples if one.split == split) for split in ("train", "test"))
    copy, model = shutil.copy(trained.path, tmp_path / "renamed.png"), lookalike.load(finished_run)
    outcome = command("search", finished_run, copy, tested.path, "-k", 200, "--exclude-own-group", "--json")
    expected = model.search(copy, 200, exclude_group=trained.group) + model.search(tested.path, 200)
    assert [row["path"] for row in outcome.json()] == [row["path"] for row in expected]
    assert len(expected) == 78 + 80 and f"left out: {tested.path.name}." in outcome.err


def test_a_picture_of_a_search_never_replaces_an_image(finished_run, pictures, tmp_path, command):
    search = "search", finished_run, *pictures[:2], "-k", 3, "-o"
    assert command(*search, tmp_path / "a.png").code == 0
    assert Image.open(tmp_path / "a.png").width == 4 * 180
    command(*search, tmp_path / "a.png").refused("--overwrite")
    trained = [one.path for one in read_split(finished_run / "split.csv").cases if one.split == "train"]
    for image in (pictures[0], trained[-1]):
        command(*search, image, "--overwrite").refused("one of the images")
    command("search", finished_run, pictures[0].parent, "-o", tmp_path / "b.png").refused("not 120")
