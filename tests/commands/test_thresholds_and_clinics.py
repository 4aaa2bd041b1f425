"""An operating point, another clinic and a recalibration, from the command to the report and the server."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import lookalike
from lookalike.data.synthetic import generate
from lookalike.prediction.predictor import Predictor
from lookalike.report.drawing import publish
from lookalike.server.app import create_app
from lookalike.server.serving import open_service
from lookalike.storage.spreadsheet import read_csv, write_csv

GOAL = "--positive", "ringed,plain", "--sensitivity", 0.8


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """Other patients, whose images are greener. Every second patient is in the sample."""
    folder = tmp_path_factory.mktemp("clinic")
    rows = read_csv(generate(folder / "cases", cases=40, seed=1))
    for row in rows:
        row |= {"path": str(folder / "cases" / row["path"]), "group": f"clinic-{row['group']}"}
        Image.fromarray((np.array(Image.open(row["path"])) * [0.8, 1, 0.8]).astype(np.uint8)).save(row["path"])
    write_csv(folder / "all.csv", rows)
    write_csv(folder / "sample.csv", [row for number, row in enumerate(rows) if number % 4 < 2])
    write_csv(folder / "few.csv", rows[:10])
    return folder


def test_evaluate_stores_a_threshold_that_every_way_of_predicting_applies(own_run, pictures, command, monkeypatch):
    def publish_if_new(plot, stem):
        return publish(plot, stem) if stem.name.startswith("threshold-") else ""

    monkeypatch.setattr("lookalike.report.page.publish", publish_if_new)
    model = lookalike.load(own_run)
    assert model.predict(pictures[0]).positive is None
    point = command("evaluate", own_run, *GOAL, "--json").json()["operating_point"]
    tested = read_csv(own_run / "predictions.csv")
    called = [row["positive"] == "True" for row in tested if row["label"] in ("plain", "ringed")]
    assert point["sensitivity"] == pytest.approx(np.mean(called))
    assert "Operating point" in (own_run / "report.html").read_text() + (own_run / "model-card.md").read_text()
    assert len(list(own_run.glob("figures/threshold-*.png"))) == 2

    answer, rows = model.predict(pictures), command("predict", own_run, pictures[0].parent, "--json").json()
    assert [row["positive"] for row in rows] == answer.positive.tolist()
    known = ~answer.unfamiliar
    scores = answer.probabilities[known][:, [model.classes.index(name) for name in point["positive"]]].sum(axis=1)
    assert (answer.positive[known] == (scores >= point["threshold"])).all() and answer.positive[~known].all()
    client = TestClient(create_app(open_service(own_run), None), base_url="http://localhost")
    served = client.post("/api/predict", content=pictures[0].read_bytes()).json()["operating_point"]
    assert (served["positive"], served["threshold"]) == (rows[0]["positive"], point["threshold"])
    assert "At the operating point" in command("predict", own_run, pictures[0], "--priors", "equal").out
    assert "operating point is deleted" in command("remove", own_run, "--case", pictures[0]).err
    assert not (own_run / "model-card.md").exists()


def test_a_new_threshold_renews_the_report_that_the_command_would_not_write(table, quick, clinic, tmp_path, no_plots):
    rows = [row | {"path": table.parent / row["path"], "age": n // 2} for n, row in enumerate(read_csv(table))]
    write_csv(tmp_path / "ages.csv", rows)
    run = lookalike.train(tmp_path / "ages.csv", tmp_path / "run", **quick | {"steps": 2}).path
    lookalike.evaluate(run, by="age:20", positive="plain,ringed", sensitivity=0.8)
    for level, options in ((0.7, {"on": "val"}), (0.6, {"data": clinic / "sample.csv"})):
        lookalike.evaluate(run, positive="plain,ringed", sensitivity=level, **options)
        stored = lookalike.load(run).metrics
        assert (stored["split"], stored["operating_point"]["chosen_for"]) == ("test", {"sensitivity": level})
        assert list(stored["subgroups"]["age"]["values"]) == ["under 20", "20 and over"]
        for name in ("report.html", "model-card.md"):
            assert f"chosen for a sensitivity of {level:.0%}" in (run / name).read_text(encoding="utf-8")


@pytest.mark.usefixtures("no_plots")
def test_an_older_predictor_gets_its_validation_results_from_the_run(own_run, pictures):
    file, identity = own_run / "model/predictor.safetensors", lookalike.load(own_run)._encoder.identity
    stored = Predictor.read(file, identity)
    replace(stored, held_out=None, priors=None, reference=None).write(file, identity)
    alone = shutil.copytree(own_run / "model", own_run.parent / "model")
    with pytest.raises(lookalike.LookalikeError, match="earlier release"):
        lookalike.predict(alone, pictures[0], priors="equal")
    assert lookalike.evaluate(own_run, positive="plain", specificity=0.7, report=False)["operating_point"]
    completed = Predictor.read(file, identity)
    assert (completed.probe == stored.probe).all()
    assert (completed.held_out.indicators == stored.held_out.indicators).all()


def test_impossible_goals_are_refused_before_any_work(finished_run, table, quick_flags, command, tmp_path):
    for flags, words in (
        (["--positive", "plain"], "--sensitivity 0.9"),
        (["--sensitivity", 0.9], "--positive"),
        (["--positive", "plain", "--sensitivity", 90], "fraction"),
        ([*GOAL, "--specificity", 0.9], "not both"),
        (["--positive", "plane", "--sensitivity", 0.9], "no class 'plane'"),
    ):
        command("evaluate", finished_run, *flags).refused(words)
    command("run", table, "-o", tmp_path / "run", *quick_flags, *flags).refused(words)
    command("run", table, "-o", tmp_path / "run", *GOAL, "--refit").refused("--refit")
    assert not (tmp_path / "run").exists()


def test_run_takes_a_goal_and_cross_validates_it_without_a_validation_split(table, quick, tmp_path, no_plots):
    rows = [row | {"path": str(table.parent / row["path"])} for row in read_csv(table)]
    rows = [row if number % 6 < 2 else row | {"label": ""} for number, row in enumerate(rows)]
    write_csv(tmp_path / "few.csv", rows)
    goal = {"positive": ["plain", "ringed"], "sensitivity": 0.8}
    metrics = lookalike.run(tmp_path / "few.csv", tmp_path / "run", **goal, **quick | {"steps": 2}).metrics
    point = metrics["operating_point"]
    assert metrics["split"] == "folds" and point["true_positives"] + point["false_negatives"] == 22
    assert "chosen without its" in (tmp_path / "run/report.html").read_text()


def test_another_clinic_is_told_and_a_sample_recalibrates(own_run, clinic, pictures, command, tmp_path, no_plots):
    out, new = tmp_path / "report", tmp_path / "new"
    metrics = command("evaluate", own_run, clinic / "all.csv", *GOAL, "-o", out, "--json").json()
    assert metrics["shift"]["groups"] == 40 and metrics["alarms"][0].startswith("These images differ")
    page = (out / "report.html").read_text()
    assert page.index("These images differ") < page.index("<b>Operating point.")
    assert "These images differ" in command("predict", own_run / "model", clinic / "all.csv", "--json").err
    assert "These images differ" in command("predict", own_run, clinic / "all.csv", "--priors", "equal").err
    assert "These images differ" not in command("predict", own_run, pictures[0].parent, "--json").err

    before = (own_run / "model/predictor.safetensors").read_bytes()
    command("recalibrate", own_run, clinic / "few.csv", "-o", new).refused("at least 10")
    assert "Sensitivity" in command("recalibrate", own_run, clinic / "sample.csv", "-o", new).out
    command("recalibrate", own_run, clinic / "sample.csv", "-o", new).refused("--overwrite")
    assert (own_run / "model/predictor.safetensors").read_bytes() == before
    after = command("evaluate", new, clinic / "all.csv", "-o", tmp_path / "after", "--json").json()
    assert (after["trained_images_left_out"], after["operating_point"]["chosen_on"]["images"]) == (40, 22)
    assert "recalibration sample" in (tmp_path / "after/report.html").read_text()
    np.testing.assert_allclose(*(lookalike.load(run).embed(pictures[:2]) for run in (own_run, new)), atol=1e-5)
