import csv
import shutil
from pathlib import Path

import pytest
import timm

import lookalike
from lookalike.evaluation.compare import cells
from lookalike.report.tables import Cell, TextTable, latex, markdown
from lookalike.storage.run_folder import RunFolder


def test_a_grid_survives_a_failed_cell_and_continues(table, quick_flags, tmp_path, command, request):
    out = tmp_path / "out"
    (tmp_path / "rows.toml").write_text('[broken]\nmethod = "single"\nobjective.loss.name = "NoSuchLoss"\n')
    grid = [
        "--methods",
        "single,dcml",
        "--vary",
        "dcml:subspaces=2,3",
        "--variants",
        tmp_path / "rows.toml",
        "--seeds",
        2,
    ]
    arguments = ["compare", table, "-o", out, *grid, *quick_flags]
    result = command(*arguments, "--json").json()

    rows = {row["name"]: row for row in result["rows"]}
    assert list(rows) == ["untrained", "single", "dcml subspaces=2", "dcml subspaces=3"]
    assert [(failure["name"], failure["seed"]) for failure in result["failures"]] == [("broken", 0), ("broken", 1)]
    assert rows["dcml subspaces=3"]["values"]["subspaces"] == [3, 3]
    assert min(rows["single"]["values"]["peak_gigabytes"]) > 0.1
    assert len(set(rows["single"]["values"]["map_at_r"])) == 2
    folders = sorted((out / "cells").iterdir())
    assert len({(cell / "split.csv").read_text() for cell in folders}) == 1
    assert {sum(past.steps for past in RunFolder(cell).read_manifest().history) for cell in folders} == {12}
    alone = command("evaluate", folders[-1], "--json", "--no-report").json()
    assert alone["map_at_r"] == pytest.approx(rows["single"]["values"]["map_at_r"][1])
    assert alone["protocols"]["against_each_other"]["untrained"]["map_at_r"] == pytest.approx(
        rows["untrained"]["values"]["map_at_r"][0]
    )

    with (out / "comparison.csv").open() as file:
        records = {record["name"]: record for record in csv.DictReader(file)}
    gain = float(records["dcml subspaces=2"]["nmi"]) - float(records["single"]["nmi"])
    assert float(records["dcml subspaces=2"]["nmi_difference"]) == pytest.approx(gain)
    for suffix in ("md", "tex", "html"):
        assert "within noise" in (out / f"comparison.{suffix}").read_text(encoding="utf-8")
    assert "The labels were 4 classes. All methods used a training set of" in (out / "comparison.html").read_text()
    assert (out / "figures/sweep-subspaces.pdf").exists()

    shutil.rmtree(folders[0])
    request.getfixturevalue("undrawn_plots")
    again = command(*arguments, "--baseline", "untrained")
    assert again.err.count("is already done") == 5
    assert "Differences from untrained" in again.out
    assert "NoSuchLoss" in again.err and "broken, seed 0, failed" in again.out
    command(*arguments, "--learning-rate", 0.1).refused("other settings", "optimiser.rate")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--methods", "single,adls"], "adls"),
        (["--vary", "steps=1,2"], "all rows share"),
        (["--vary", "dim"], "key=value"),
        (["--vary", "dimension=1,2"], "Unknown setting dimension"),
        (["--methods", "single", "--vary", "dcml:subspaces=2"], "not compared"),
        (["--baseline", "best"], "not compared"),
        (["--seeds", "three"], "--seeds"),
    ],
)
def test_a_wrong_grid_is_refused_before_any_work(flags, words, table, tmp_path, command):
    command("compare", table, "-o", tmp_path / "out", *flags).refused(words)
    assert not (tmp_path / "out").exists()


def test_names_stay_text_in_markdown_and_latex():
    table = TextTable("50% of $x", ["", "R@1"], [[Cell("a|b <i> \\input{x}_"), Cell("1.0 ± 0.1")]])
    assert r"| a\|b \<i\> \\input{x}\_ | 1.0 ± 0.1 |" in markdown(table)
    assert r"a\textbar{}b \textless{}i\textgreater{} \textbackslash{}input\{x\}\_ & 1.0 $\pm$ 0.1 \\" in latex(table)
    assert r"\caption{50\% of \$x}" in latex(table)


def test_a_cell_needs_neither_of_two_things_that_windows_lacks(table, quick, tmp_path, monkeypatch, undrawn_plots):
    (tmp_path / "resource.py").write_text("raise ImportError('not on Windows')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("multiprocessing.get_all_start_methods", lambda: ["spawn"])
    result = lookalike.compare(table, tmp_path / "out", methods="single", seeds=1, **quick | {"steps": 2})
    assert "seconds" in result["rows"][1]["values"] and "peak_gigabytes" not in result["rows"][1]["values"]


def test_a_cell_is_named_after_its_starting_weights_and_the_code(tmp_path, monkeypatch):
    def folder(weights):
        return cells.Cell.under(tmp_path, "a", {"data": {"source": "."}, "seed": 0}, "test", weights).run.path

    first = folder("x")
    assert folder("x") == first != folder("y")
    package = Path(lookalike.__file__).parent
    copy = shutil.copytree(package, tmp_path / "lookalike", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cells, "__file__", copy / Path(cells.__file__).relative_to(package))
    monkeypatch.setattr(cells, "code_digest", cells.code_digest.__wrapped__)
    assert folder("x") == first
    rule = copy / "config/rules.py"
    rule.write_bytes(rule.read_bytes() + b"# edited")
    assert folder("x") != first


def test_each_backbone_has_its_own_rows_and_its_own_untrained_one(table, tiny_dinov2, tmp_path, command, undrawn_plots):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "resnet", safe_serialization=True)
    backbones = [str(tiny_dinov2), str(tmp_path / "resnet")]
    flags = ["--methods", "single", "--seeds", 1, "--steps", 2, "--image-size", 56, "--json"]
    result = command(
        "compare", table, "-o", tmp_path / "out", "--vary", f"backbone={','.join(backbones)}", *flags
    ).json()
    rows = {row["name"]: row for row in result["rows"]}
    assert list(rows) == [f"{family} backbone={name}" for family in ("untrained", "single") for name in backbones]
    assert len({row["values"]["map_at_r"][0] for row in rows.values()}) == 4
    assert rows[f"single backbone={backbones[1]}"]["differences"]["recall_at_1"]["interval"]
    assert result["backbone"] == "tiny-dinov2, resnet"
