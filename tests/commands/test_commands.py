import json
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest

import lookalike
from lookalike.cli.arguments import parse_value
from lookalike.config.request import make_request, overrides_of
from lookalike.data.split_file import read_split
from lookalike.storage.spreadsheet import read_csv

KEYS = ["recall_at_1", "recall_at_2", "recall_at_4", "recall_at_10", "balanced_recall_at_1", "map_at_r", "nmi", "f1"]


def main_metrics(metrics):
    return pytest.approx({key: metrics[key] for key in KEYS}, abs=1e-6)


def test_a_run_holds_its_records_and_no_pickle(finished_run):
    files = {path.relative_to(finished_run).as_posix() for path in finished_run.rglob("*") if path.is_file()}
    assert {"config.toml", "split.csv", "history.csv", "metrics.json", "report.html", "model/model.json"} <= files
    for figure in ("training", "subspaces", "confusion", "tsne", "spectrum", "successes", "failures", "attention"):
        assert {f"figures/{figure}.png", f"figures/{figure}.pdf"} <= files
    assert {name.rpartition(".")[2] for name in files if ".lance/" not in name} <= {
        "toml",
        "csv",
        "json",
        "html",
        "png",
        "md",
        "onnx",
        "pdf",
        "safetensors",
        "lock",
    }
    assert str(finished_run.parents[1]) not in (finished_run / "model/model.json").read_text()


def test_evaluate_score_embed_and_the_api_agree(finished_run, table, tmp_path, command):
    evaluated = command("evaluate", finished_run, "--json", "--no-report").json()
    assert {key: json.loads((finished_run / "metrics.json").read_text())[key] for key in KEYS} == main_metrics(
        evaluated
    )

    test = [sample for sample in read_split(finished_run / "split.csv").cases if sample.split == "test"]
    vectors = lookalike.load(finished_run).embed([sample.path for sample in test])
    scored = lookalike.score(vectors, [sample.label for sample in test], [sample.group for sample in test])
    assert {key: scored[key] for key in KEYS} == main_metrics(evaluated)

    assert command("embed", finished_run, table.parent / "images", "-o", tmp_path / "all.npz").code == 0
    scored = command("score", tmp_path / "all.npz", finished_run / "split.csv", "--on", "test", "--json").json()
    assert {key: scored[key] for key in KEYS} == main_metrics(evaluated)
    command("embed", finished_run, table, "-o", tmp_path / "all.npz").refused("already exists", "--overwrite")


def test_the_terminal_names_both_protocols_and_the_baselines(finished_run, command):
    text = command("evaluate", finished_run, "--no-report").out
    for words in (
        "Search among the test images",
        "Search of the training images",
        "Untrained",
        "commonest class",
        "Differential: the list of classes",
        "--positive NAMES --sensitivity 0.9",
    ):
        assert words in text
    assert "inflated" not in text and "inflated" in (finished_run / "report.html").read_text()


def test_scoring_val_keeps_the_report_of_test(finished_run, command):
    assert command("evaluate", finished_run, "--on", "val", "--json").json()["split"] == "val"
    assert json.loads((finished_run / "metrics.json").read_text())["split"] == "test"


def test_other_data_are_scored_without_the_trained_images_even_if_renamed(finished_run, table, tmp_path, command):
    for number, row in enumerate(read_csv(table)):
        (tmp_path / row["label"]).mkdir(exist_ok=True)
        shutil.copy(table.parent / row["path"], tmp_path / row["label"] / f"{number}.png")
    trained = len(read_split(finished_run / "split.csv").rows("train"))
    metrics = command("evaluate", finished_run, tmp_path, "--json").json()
    assert (metrics["trained_images_left_out"], metrics["queries"]) == (trained, 120 - trained)


def test_score_matches_paths_from_another_machine_in_any_order(table, tmp_path, command):
    rows = read_csv(table)[::-1]
    classes = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    paths = ["D:\\study\\" + row["path"].replace("/", "\\") for row in rows]
    np.savez(tmp_path / "own.npz", paths=paths, embeddings=np.eye(4)[classes])
    assert command("score", tmp_path / "own.npz", table, "--json").json()["map_at_r"] == 1
    np.savez(tmp_path / "stray.npz", paths=["nowhere.png", *paths[1:]], embeddings=np.eye(4)[classes])
    command("score", tmp_path / "stray.npz", table).refused("nowhere.png")
    command("score", table, table).refused(".npz")


def test_a_model_loads_alone_and_offline(table, quick, tmp_path, monkeypatch):
    backbone = shutil.copytree(quick["backbone"], tmp_path / "backbone")
    image = table.parent / "images/case000a.png"
    expected = lookalike.train(table, tmp_path / "run", **quick | {"backbone": str(backbone)}).embed([image])
    moved = (tmp_path / "run/model").rename(tmp_path / "moved")
    shutil.rmtree(backbone)
    shutil.rmtree(tmp_path / "run")
    monkeypatch.setattr(socket, "socket", None)
    np.testing.assert_array_equal(lookalike.load(moved).embed([image]), expected)


def test_the_report_is_self_contained_and_keeps_labels_as_text(table, quick_flags, tmp_path, command):
    names = {"plain": "<script>alert(1)</script>", "striped": "$\\frac{$", "dotted": "=1+1", "ringed": "[red]黒色腫"}
    rows = [row | {"path": str(table.parent / row["path"]), "label": names[row["label"]]} for row in read_csv(table)]
    lines = ["path\tlabel\tgroup", *("\t".join(row.values()) for row in rows)]
    (tmp_path / "odd.tsv").write_text("\n".join(lines), encoding="utf-8")
    metrics = command("run", tmp_path / "odd.tsv", "-o", tmp_path / "run", *quick_flags, "--json").json()
    assert set(metrics["per_class"]) == set(names.values())
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert page.count('src="') == page.count('src="data:image/png') >= 6
    assert str(tmp_path) not in page
    assert f"<b>{100 * metrics['recall_at_1']:.0f}%</b>" in page
    assert ",'=1+1," in (tmp_path / "run/split.csv").read_text(encoding="utf-8")


def test_help_imports_nothing_heavy():
    code = "import sys, lookalike.cli as cli; cli.main(['run', '--help']); assert 'numpy' not in sys.modules"
    assert (
        "--minutes" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


@pytest.mark.usefixtures("no_plots")
def test_evaluate_obeys_or_refuses_its_flags(finished_run, table, command):
    own = command("evaluate", finished_run, "--json", "--no-report").json()
    named = command("evaluate", finished_run, table, "--on", "test", "--json").json()
    assert {key: named[key] for key in KEYS} == main_metrics(own)
    command("evaluate", finished_run, "--group", "lesion").refused("as DATA")


def test_flags_over_a_runs_config_change_what_they_name(finished_run):
    flags = {"backbone": {"name": "a/copy"}, "optimiser": {"rate": 1e-5}}
    config = make_request(overrides_of(flags, finished_run / "config.toml"))
    assert (config.backbone.stage, config.optimiser.backbone_rate) == (2, pytest.approx(2e-6))
    assert list(map(parse_value, ["False", "true", ".05", "1e-3", "gate", "42x56"])) == [
        False,
        True,
        0.05,
        0.001,
        "gate",
        "42x56",
    ]
