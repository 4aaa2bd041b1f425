"""What a prediction says of a model that has learned nothing."""

import shutil

import numpy as np
import pytest

import lookalike
from lookalike.evaluation.reliability import useless_model_notes
from lookalike.prediction.predictor import Predictor
from lookalike.prediction.regressor import Regressor
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json, write_json


@pytest.mark.parametrize(
    ("of_rare", "of_common", "is_useless"), [(0.1, 0.9, True), (0.5, 0.5, True), (0.6, 0.9, False)]
)
def test_a_model_without_a_report_is_judged_by_its_validation_images(of_rare, of_common, is_useless, tmp_path):
    labels = (np.arange(100) >= 10).astype(int)
    scores = np.where(labels, of_common, of_rare)
    predictor = Predictor(np.zeros((3, 2)), scores, labels, np.arange(100), 500, None, 100)
    assert len(useless_model_notes(RunFolder(tmp_path), predictor)) == is_useless


def test_predict_repeats_the_verdict_of_the_report(finished_run, pictures, tmp_path, command):
    run = RunFolder(shutil.copytree(finished_run, tmp_path / "run"))
    metrics = read_json(run.metrics, "metrics")
    for of_class in metrics["answers_per_class"].values():  # The tiny model may call every image one class.
        of_class["specificity"] = 0.5
    for interval, is_useless in (([0.9, 1], False), ([0.1, 0.4], True)):
        metrics["intervals"]["balanced_accuracy"] = interval
        write_json(run.metrics, "metrics", metrics)
        assert ("Do not rely" in command("predict", run.path, pictures[0]).err) == is_useless
        assert lookalike.load(run.path).predict(pictures[:1]).notes[0].startswith("Do not rely") == is_useless


@pytest.mark.parametrize(("median_error", "is_useless"), [(9.0, True), (10.2, True), (14.0, False)])
def test_a_number_without_a_report_is_judged_against_the_median(median_error, is_useless, tmp_path):
    errors, zeros = np.tile([5.0, 15.0], 50), np.zeros(100, int)
    of_numbers = {"usual_values": np.zeros(3), "floor": np.zeros(1), "median_error": np.array([median_error])}
    regressor = Regressor(np.zeros((3, 1)), -errors, zeros, np.arange(100), 500, None, 100, **of_numbers)
    notes = useless_model_notes(RunFolder(tmp_path), regressor)
    assert ["always answering the median" in note for note in notes] == [True] * is_useless
