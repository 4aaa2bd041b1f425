"""The examples in the docs, run as they stand."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from helpers import ROOT, block

import lookalike
from lookalike import parts
from lookalike.cli.commands import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_a_head_of_ones_own(table, pictures, quick_flags, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_parts.py").write_text(block("extending.md", "python"))
    train, compare = (
        shlex.split(line.replace("DATA", str(table)))[1:] for line in block("extending.md", "sh").splitlines()
    )
    subprocess.run([sys.executable, "-m", "lookalike", *train, *quick_flags], check=True)

    command("explain", "runs/own", *pictures[:2]).refused("my_parts:LoudestHead", "--plugin")
    assert "my_parts" not in sys.modules
    why = command("explain", "runs/own", *pictures[:2], "--plugin", "my_parts.py", "--json").json()
    first, second = lookalike.load("runs/own").embed(pictures[:2])
    assert why["similarity"] == pytest.approx(first @ second, abs=1e-4)
    result = command(*compare, *quick_flags, "--seeds", 1, "--json").json()
    assert [row["name"] for row in result["rows"]] == ["untrained", "single head=average", "single head=loudest"]
    Path("my_parts.py").write_text(block("extending.md", "python").replace("2.0", "4.0"))
    assert command(*compare, *quick_flags, "--seeds", 1).err.count("is already done") == 1


def test_an_objective_and_a_schedule_of_ones_own(table, quick, tmp_path):
    batch_sizes = []

    @parts.register_schedule("five at a time")
    class Five(parts.Schedule):
        def lesson(self, step, rng):
            return parts.Lesson(rng.choice(self.course.rows, 5))

    @parts.register_objective("spread out")
    class SpreadOut(parts.Objective):
        def forward(self, batch):
            batch_sizes.append(len(batch.labels))
            return sum(own.mean(dim=0).norm() for own in batch.embeddings())

    lookalike.train(table, tmp_path, objective="spread out", schedule="five at a time", **quick)
    assert batch_sizes == [5] * 12


def test_the_mixture(table, quick, tmp_path):
    (tmp_path / "mix.toml").write_text(block("extending.md", "toml"))
    assert lookalike.train(table, tmp_path / "run", config=tmp_path / "mix.toml", **quick).subspace_sizes == [8] * 4


def test_the_python_example(table, pictures, quick, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(table.parent, tmp_path / "work"))
    for name, picture in zip(("a.png", "b.png"), pictures, strict=False):
        shutil.copy(picture, name)
    train, names = lookalike.train, {}
    monkeypatch.setattr(lookalike, "train", lambda *arguments, **options: train(*arguments, **options, **quick))
    exec(block("python.md", "python"), names)
    assert names["why"].similarity == pytest.approx(names["vectors"][0] @ names["vectors"][1], abs=1e-4)
    assert Path(names["rows"][0]["path"]).name == pictures[0].name


def test_the_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    names = {}
    for cell in json.loads((ROOT / "examples/tour.ipynb").read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec(re.sub(r'(steps(=|": ))\d+', r"\g<1>4", "".join(cell["source"])), names)
    assert names["rows"][0]["path"] == str(names["query"].absolute())
    assert names["why"].similarity == pytest.approx(names["rows"][1]["similarity"], abs=1e-3)


def commands_in(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)).replace("\\\n", "")
    lines = re.findall(r"(?:^|-m )lookalike (.*)", re.sub(r"\$(HAM|SWEEP)", "DATA", blocks), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_every_command_in_the_docs_is_understood():
    commands = [arguments for page in PAGES for arguments in commands_in(page)]
    assert len(commands) > 50
    for arguments in commands:
        app.parse_args(arguments, exit_on_error=False)


@pytest.mark.usefixtures("undrawn_plots")
def test_the_commands_that_use_a_run(segmented_run, table, pictures, tmp_path, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(table.parent, tmp_path / "work"))
    shutil.copytree(segmented_run, "runs/a")
    lines = table.read_text(encoding="utf-8").splitlines()
    Path("cases.csv").write_text("".join(f"{line},{'60,female' if n else 'age,sex'}\n" for n, line in enumerate(lines)))
    for name, picture in zip(("query.jpg", "match.jpg", "new-scans/a.png", "scans/a.png"), pictures, strict=False):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(picture, name)
    command("index", "runs/a", "cases.csv", "--keep-columns", "age,sex")
    command("embed", "runs/a", table, "-o", "theirs.npz")
    stand_ins = {"DATA": table, "OTHER_DATA": table, "true-masks": table.parent / "masks"}
    for page in ("inspect", "figures", "search", "explanations", "masks"):
        for arguments in commands_in(ROOT / f"docs/{page}.md"):
            # These two train for minutes, and have tests of their own.
            if arguments[:2] not in (["segment", "train"], ["segment", "compare"]):
                outcome = command(*(stand_ins.get(word, word) for word in arguments))
                assert outcome.code == 0, (arguments, outcome.err)


def test_the_manual_builds_and_every_link_leads_somewhere(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path], cwd=ROOT, check=True)
    targets = re.findall(r"\]\((?!https:)([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert [target for target in targets if not (ROOT / target).exists()] == []
