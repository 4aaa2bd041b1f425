"""The examples in the docs, run as they stand."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, block

import lookalike
from lookalike import parts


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


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
