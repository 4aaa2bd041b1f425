import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import block
from PIL import Image
from safetensors.torch import load_file, save_file

import lookalike
from lookalike.export import graph_of_network
from lookalike.io.pictures import read_picture
from lookalike.networks.heads import HEADS
from lookalike.networks.saving import open_encoder
from lookalike.prediction.predictor import Predictor
from lookalike.segment.segmenter import open_segmenter
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import read_csv, write_csv

# Converting takes time for each layer, so there is one frozen stage and one trainable.
CASES = {head: {"head.name": head, "backbone.stage": 2, "backbone.frozen": 1} for head in HEADS}
CASES["average"] |= {"backbone.class_token": True}
# The script's test exports a gate on a transformer.
CASES["gate"] |= {"backbone.name": "resnet10t", "backbone.pretrained": False}


def session_of(file):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import InferenceSession

    return InferenceSession(file)


def pixels_of(paths, views):
    return np.stack([views.evaluation_view(read_picture(path, views).reduced) for path in paths])


def assert_predicts_alike(session, model, pictures, views):
    noise = np.random.default_rng(0).integers(2, size=(1, views.height, views.width, 3), dtype=np.uint8) * 255
    pixels = np.concatenate([pixels_of(pictures[:20], views), noise])
    probabilities, unfamiliar = session.run(["probabilities", "unfamiliar"], {"pixels": pixels})
    answer = model.predict([*pictures[:20], noise[0]])
    assert probabilities == pytest.approx(answer.probabilities, abs=1e-3)
    assert unfamiliar.tolist() == answer.unfamiliar.tolist() and 0 < unfamiliar.sum() < 10
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == answer.classes
    return probabilities


def test_each_finding_has_its_own_probability(table, pictures, quick, command, tmp_path):
    rows = [row | {"path": table.parent / row["path"]} for row in read_csv(table)]
    write_csv(
        tmp_path / "a.csv", [row | {"label": row["label"] + "|large" * (n % 4 < 2)} for n, row in enumerate(rows)]
    )
    model = lookalike.train(tmp_path / "a.csv", tmp_path / "run", settings=CASES["average"], **quick | {"steps": 2})
    outcome = command("export", tmp_path / "run/model", "-o", tmp_path / "bare.onnx")
    assert "no predictions" in outcome.err and len(session_of(tmp_path / "bare.onnx").get_outputs()) == 2
    assert command("export", tmp_path / "run", "-o", tmp_path / "a.onnx").code == 0
    views = open_encoder(tmp_path / "run", "cpu").views
    assert assert_predicts_alike(session_of(tmp_path / "a.onnx"), model, pictures, views).sum(axis=1).mean() > 1.2


def test_a_model_of_a_number_is_exported_and_shared(table, pictures, quick, command, tmp_path):
    paths = [table.parent / row["path"] for row in read_csv(table)]
    write_csv(tmp_path / "a.csv", [{"path": path, "grams": 30 * np.mean(Image.open(path))} for path in paths])
    options = quick | {"steps": 2, "settings": CASES["average"], "target": "grams"}
    model = lookalike.train(tmp_path / "a.csv", tmp_path / "run", **options)
    assert command("export", tmp_path / "run", "-o", tmp_path / "a.onnx").code == 0
    pixels = pixels_of(pictures[:20], open_encoder(tmp_path / "run", "cpu").views)
    (values,) = session_of(tmp_path / "a.onnx").run(["value"], {"pixels": pixels})
    assert values[:, 0] == pytest.approx(model.predict(pictures[:20]).value, rel=1e-3) and values.std() > 10
    model.index(tmp_path / "a.csv")
    model.share(tmp_path / "copy")
    np.testing.assert_array_equal(*(m.predict(pictures[:3]).high for m in (model, lookalike.load(tmp_path / "copy"))))


def test_a_model_of_cases_predicts_for_a_batch_as_one_case(table, pictures, quick, command, tmp_path):
    rows = [
        {"path": table.parent / row["path"], "label": row["label"], "visit": row["group"]} for row in read_csv(table)
    ]
    write_csv(tmp_path / "a.csv", rows)
    settings = CASES["average"] | {"fall_back": False}
    lookalike.train(tmp_path / "a.csv", tmp_path / "run", case="visit", settings=settings, **quick | {"steps": 2})
    weights = load_file(file := tmp_path / "run/model/weights.safetensors")
    gate = {name: values + torch.randn_like(values) for name, values in weights.items() if "image_gate" in name}
    save_file(weights | gate, file)
    assert gate and command("export", tmp_path / "run", "-o", tmp_path / "a.onnx").code == 0
    session, model = session_of(tmp_path / "a.onnx"), lookalike.load(tmp_path / "run")
    assert "probabilities" not in [output.name for output in session.get_outputs()]
    for case in (pictures[:2], pictures[2:7]):
        pixels = pixels_of(case, open_encoder(tmp_path / "run", "cpu").views)
        embedding, probabilities = session.run(["case_embedding", "case_probabilities"], {"pixels": pixels})
        assert embedding == pytest.approx(model.embed([case]), abs=1e-4)
        assert probabilities == pytest.approx(model.predict([case]).probabilities, abs=1e-3)
        assert np.ptp(probabilities) > 0.01


def test_a_model_of_planes_and_sequences_exports_no_predictions(studies_run):
    encoder = open_encoder(studies_run, "cpu")
    predictor = Predictor.read(RunFolder(studies_run).predictor, encoder.identity)
    assert predictor and graph_of_network(encoder.network, predictor).outputs == ["embedding", "attention"]


@pytest.mark.parametrize("case", CASES)
def test_every_head_agrees_with_pytorch(case, table, pictures, quick, command, tmp_path):
    options = quick | {"steps": 2, "subspaces": 2} | ({"backbone": None} if case == "gate" else {})
    model = lookalike.train(table, tmp_path / "run", method="single", settings=CASES[case], **options)
    assert command("export", tmp_path / "run", "-o", tmp_path / "a.onnx").code == 0
    session, network = session_of(tmp_path / "a.onnx"), open_encoder(tmp_path / "run", "cpu").network
    for count in (1, 7):
        pixels = pixels_of(pictures[:count], network.views)
        embedding, attention = session.run(["embedding", "attention"], {"pixels": pixels})
        assert embedding == pytest.approx(model.embed(pictures[:count]), abs=1e-4)
        assert (attention.ndim, len(attention)) == (4, count)
        own = network(torch.tensor(pixels)).attention
        assert attention == pytest.approx(np.ones_like(attention) if own is None else own.detach().numpy(), abs=1e-4)
    assert_predicts_alike(session, model, pictures, network.views)
    assert os.fsencode(sys.prefix) not in (tmp_path / "a.onnx").read_bytes()


def test_the_segmenter(segmented_run, pictures, command, tmp_path):
    assert command("export", segmented_run, "--segmenter", "-o", tmp_path / "a.onnx").code == 0
    session, segmenter = session_of(tmp_path / "a.onnx"), open_segmenter(RunFolder(segmented_run), "cpu")
    (probability,) = session.run(None, {"pixels": pixels_of(pictures[:1], segmenter.views)})
    expected = segmenter.probabilities([read_picture(pictures[0], segmenter.views).reduced])
    assert probability == pytest.approx(expected, abs=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["threshold"]) == segmenter.threshold
    command("export", segmented_run, "-o", tmp_path / "a.onnx").refused("--overwrite")


def test_the_script_searches_without_pytorch(finished_run, table, pictures, command, tmp_path):
    command("export", finished_run / "model", "-o", tmp_path / "model.onnx")
    command("embed", finished_run, table, "-o", tmp_path / "gallery.npz")
    (tmp_path / "search.py").write_text(block("export.md", "python") + "assert 'torch' not in sys.modules\n")
    found = subprocess.check_output([sys.executable, "search.py", pictures[5]], cwd=tmp_path, text=True)
    assert found.splitlines()[0] == f"1.0000 {pictures[5]}"
