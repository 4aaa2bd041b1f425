import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm

import lookalike
from lookalike.evaluation.compare import cells
from lookalike.report.markup import latex, markdown
from lookalike.report.tables import Cell, TextTable
from lookalike.storage.run_folder import RunFolder


def test_a_grid_survives_a_failed_cell_and_continues(table, quick_flags, tmp_path, command):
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
    assert {sum(past["steps"] for past in RunFolder(cell).read_facts()["history"]) for cell in folders} == {12}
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
    assert (out / "figures/sweep-subspaces.pdf").exists()

    shutil.rmtree(folders[0])
    again = command(*arguments, "--baseline", "untrained")
    assert again.err.count("is already done") == 5
    assert "Points against untrained" in again.out
    assert "NoSuchLoss" in again.out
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


def test_cells_of_other_code_are_not_returned(table, quick, tmp_path):
    """In a copy of the package that can be edited, and with neither of two things that Windows lacks."""
    site, weights = tmp_path / "site", quick["backbone"]
    shutil.copytree(Path(lookalike.__file__).parent, site / "lookalike")
    (site / "resource.py").write_text("raise ImportError('not on Windows')")
    start = "import multiprocessing as m, lookalike.cli as c; m.get_all_start_methods = lambda: ['spawn']; c.main()"
    flags = ["--methods", "single", "--seeds", "1", "--steps", "2", "--image-size", "28", "--backbone", weights]

    def values():
        command = [sys.executable, "-c", start, "compare", table, "-o", tmp_path / "out", *flags, "--json"]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(site)})
        return json.loads(printed)["rows"][1]["values"]

    before, rule = values(), site / "lookalike/planning/rules/embedding.py"
    assert "peak_gigabytes" not in before
    rule.write_text(rule.read_text().replace("(128, 256, 512)", "(8,)"))
    assert values()["spectral_decay"] != before["spectral_decay"]


def test_a_cell_is_named_after_its_starting_weights(tmp_path):
    overrides = {"data": {"source": "."}, "seed": 0}
    first, again, other = (cells.Cell.under(tmp_path, "a", overrides, "test", one).run.path for one in "xxy")
    assert first == again != other


def test_each_backbone_has_its_own_rows_and_its_own_untrained_one(table, tiny_dinov2, tmp_path, command):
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
