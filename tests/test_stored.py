"""The second promise: what a release stored opens whole in every later one."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tomli_w
from helpers import ROOT
from PIL import Image

import lookalike
from lookalike.config.request import make_request, overrides_of
from lookalike.data.patients import pseudonym
from lookalike.storage.versions import FORMAT_VERSIONS, read_json

RELEASES = sorted(path.parent for path in (ROOT / "tests/stored").glob("*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    """Works in a copy, whose runs are told where their images now lie."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    expected = json.loads(Path("expected.json").read_text())
    for path in Path().rglob("*"):
        if path.suffix in (".toml", ".csv", ".json"):
            path.write_bytes(path.read_bytes().replace(expected["root"].encode(), bytes(Path.cwd())))
    return expected


def test_every_version_of_every_format_has_an_example():
    examples = [json.loads((release / "expected.json").read_text())["formats"] for release in RELEASES]
    for kind, newest in FORMAT_VERSIONS.items():
        assert {formats[kind] for formats in examples if kind in formats} == set(range(1, newest + 1))


@pytest.mark.usefixtures("new_graphs")
def test_models_give_their_recorded_embeddings(expected):
    assert len(expected["embeddings"]) >= 3
    for run, vectors in expected["embeddings"].items():
        np.testing.assert_allclose(lookalike.load(run).embed(expected["images"]), vectors, atol=1e-4)
        assert Path(run, "model/graph.onnx").stat().st_size


@pytest.mark.usefixtures("new_graphs")
def test_the_gallery_and_the_segmenter_answer_as_they_did(expected):
    model, image = lookalike.load("auto"), expected["images"][0]
    assert [row["similarity"] for row in model.search(image, 5)] == pytest.approx(expected["similarities"], abs=1e-4)
    np.testing.assert_allclose(model.segment.probability(image)[::4, ::4], expected["probability"], atol=1e-2)
    assert len(model.index("cases/cases.csv", include_held_out=True)["added"]) > 0


def test_edited_labels_stand_and_undone_ones_do_not(expected):
    edited = [row["label"] for row in lookalike.load("auto").labels() if row["edited"]]
    assert edited == ["edited"] * ("label edits" in expected["formats"])


@pytest.mark.parametrize("expected", [ROOT / "tests/stored/0.2"], indirect=True)
def test_the_records_of_an_old_run_are_kept_up_without_its_network(expected):
    code = """
import sys
from lookalike.cli import main

main(["labels", "auto", "-o", "labels.csv"])
main(["relocate", "auto", "moved"])
main(["remove", "auto", "--group", "case000"])
assert not (loaded := {"torch", "openvino"} & set(sys.modules)), loaded
"""
    Path("moved").mkdir()
    Path("cases/images").rename("moved/images")
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "case000" in Path("labels.csv").read_text()
    assert "case000" not in (split := Path("auto/split.csv").read_text()) and "moved" in split


def test_accepted_masks_stand(expected):
    if "mask edits" in expected["formats"]:
        lookalike.load("auto").index("cases/cases.csv")  # The gallery learns where the images now lie.
        (row,) = lookalike.load("auto").segment.export("accepted")
        np.testing.assert_array_equal(np.asarray(Image.open(row["mask"])) > 0, np.tri(28, dtype=bool))
    else:
        with pytest.raises(lookalike.LookalikeError, match="No case"):
            lookalike.load("auto").segment.export("accepted")


def test_the_plain_patient_ids_of_an_old_run_do_not_pass_into_its_table_of_labels(expected):
    assert lookalike.load("auto").labels()[0]["group"] == "case000"
    config = tomllib.loads(Path("auto/config.toml").read_text())
    config["data"]["group"] = "patient_id"
    Path("auto/config.toml").write_text(tomli_w.dumps(config))
    assert lookalike.load("auto").labels()[0]["group"] == pseudonym("case000")


@pytest.mark.usefixtures("no_plots")
def test_a_run_is_scored_as_it_was(expected, command):
    stored = read_json(Path("auto/metrics.json"), "metrics")
    now = command("evaluate", "auto", "--json").json()
    assert now["map_at_r"] == pytest.approx(stored["map_at_r"], abs=0.02)
    assert "Dice" in Path("auto/report.html").read_text()


def assert_resumes(expected, capsys):
    """An older checkpoint goes on with today's corrected losses, so its model ends near the recorded one."""
    vectors = lookalike.train(out="interrupted", resume=True).embed(expected["images"])
    is_current = expected["formats"]["checkpoint"] == FORMAT_VERSIONS["checkpoint"]
    np.testing.assert_allclose(vectors, expected["embeddings"]["diva"], atol=5e-3 if is_current else 5e-2)
    said = capsys.readouterr().err
    assert "Continuing after step 4" in said
    return said


def test_a_checkpoint_resumes_to_the_recorded_model(expected, capsys):
    assert_resumes(expected, capsys)


@pytest.mark.parametrize("expected", RELEASES[:1], indirect=True, ids=["0.1"])
def test_a_checkpoint_resumes_on_its_own_images_where_more_are_read_now(expected, capsys):
    Image.open(expected["images"][0]).rotate(90).save("cases/images/more.gif")
    with Path("cases/cases.csv").open("a") as table:
        table.write("images/more.gif,plain,more\n")
    assert "Going on with those in" in assert_resumes(expected, capsys)


def test_a_finished_run_resumes_and_its_config_keeps_its_gate(expected, command):
    assert "already trained" in command("train", "-o", "auto", "--resume").err
    stored = tomllib.loads(Path("auto/config.toml").read_text())["head"]
    added_since = {"settles_after": 0, "sharpness": 0, "detectors": None, "batch_norm": False}
    assert make_request(overrides_of({}, "auto/config.toml")).head == added_since | stored


def test_an_old_config_trains_with_the_corrected_loss_of_diva(expected):
    request = make_request(overrides_of({"method": "diva", "data": {"source": "."}}, "diva/config.toml"))
    assert (request.objective["decorrelation_dim"], request.objective["dance_weights"]) == (128, "capped")


def test_the_other_formats_open(expected):
    assert read_json(Path("comparison/lookalike-comparison.json"), "comparison")["settled"]
    for path in Path("auto/mask-comparison").glob("*.json"):
        assert read_json(path, "mask comparison")
    pixels = np.stack([lookalike.read_image(image) for image in expected["images"]])
    (vectors,) = onnxruntime.InferenceSession("model.onnx").run(["embedding"], {"pixels": pixels})
    np.testing.assert_allclose(vectors, expected["embeddings"]["auto"], atol=1e-4)


def test_every_stored_run_predicts(expected):
    for run in expected["embeddings"]:
        model = lookalike.load(run)
        answer = model.predict(expected["images"])
        assert answer.probabilities.shape == (len(expected["images"]), len(model.classes))
        np.testing.assert_allclose(answer.probabilities.sum(axis=1), 1)


@pytest.mark.usefixtures("undrawn_plots")
def test_a_comparison_that_took_its_settings_from_a_run_goes_on(expected, command):
    stored = json.loads((marker := Path("comparison/lookalike-comparison.json")).read_text())
    version = {"format_version": expected["formats"]["config"]}
    Path("settings.toml").write_text(tomli_w.dumps(version | stored["asked"]))
    # Today's comparisons store no paths, so the command names them.
    paths = ["cases/cases.csv", "--backbone", "backbone"] * (expected["formats"]["comparison"] > 1)
    rows = command(
        "compare", *paths, "--config", "settings.toml", "-o", marker.parent, "--methods", "single", "--seeds", 1
    )
    assert rows.code == 0, rows.err
