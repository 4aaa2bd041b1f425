"""A run whose images have moved."""

import shutil

import pytest
import torch
from helpers import scene, weights

import lookalike
from lookalike.data.split_file import read_split
from lookalike.training import checkpoint

pytestmark = pytest.mark.usefixtures("no_plots", "undrawn_plots")


@pytest.mark.parametrize("flags", [[], ["--hide-names"]], ids=["names shown", "names hidden"])
def test_every_command_finds_them(flags, table, masks, quick_flags, tmp_path, command):
    old, run = shutil.copytree(table.parent, tmp_path / "old"), tmp_path / "run"
    before = command("run", old / table.name, "-o", run, *quick_flags, *flags, "--json").json()
    (tmp_path / "disk").mkdir()
    new = old.rename(tmp_path / "disk/new")
    command("evaluate", run).refused("lookalike relocate")
    command("relocate", run, masks).refused("none of the run's images")
    assert "120 of the run's images and 80 of its gallery's" in command("relocate", run, tmp_path / "disk").err

    assert command("evaluate", run, "--json").json() == before
    trained = next(one.path for one in read_split(run / "split.csv").cases if one.split == "train")
    assert trained.parent == new / "images"
    assert command("search", run, trained, "--json").json()[0]["path"] == str(trained)
    changes = command("index", run, new / table.name, "--prune", "--json", "--include-held-out").json()
    assert (len(changes["added"]), changes["updated"], changes["removed"], changes["unchanged"]) == (40, [], [], 80)
    assert command("segment", "train", run, "--steps", 2, "--encoder", "none", "--set", "width=2").code == 0
    assert "already trained" in command("train", new / table.name, "-o", run, "--resume").err
    assert command("relocate", run, new).code == 0


def test_cases_from_elsewhere_are_not_given_up_for_namesakes(table, quick_flags, tmp_path, command):
    old, run = shutil.copytree(table.parent, tmp_path / "old/data"), tmp_path / "run"
    assert command("run", old / table.name, "-o", run, *quick_flags).code == 0
    names = ["old/more/stays", "new/more/stays", "old/more/gone", "new/more/gone", "old/more/copied"]
    files = [tmp_path / f"{name}.png" for name in names]
    for number, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        scene(number).save(file)
    copy = shutil.copy(files[4], tmp_path / "new/more")
    (tmp_path / "more.csv").write_text(f"path,label\n{files[3]},newer\n{copy},corrected\n")
    assert command("index", run, files[0].parent).code == command("index", run, tmp_path / "more.csv").code == 0
    files[2].unlink()
    old.rename(tmp_path / "new/data")
    assert "81 of its gallery's" in command("relocate", run, tmp_path / "new").err
    nearest = [lookalike.load(run).search(file, 1)[0] for file in (files[0], files[3], copy)]
    expected = [(str(files[0]), None), (str(files[3]), "newer"), (copy, "corrected")]
    assert [(one["path"], one["label"]) for one in nearest] == expected


@pytest.mark.parametrize("moved", ["a folder per class", "the images but not their table"])
def test_an_interrupted_training_resumes(moved, table, quick, tmp_path, monkeypatch, command):
    data = shutil.copytree(table.parent, tmp_path / "data")
    source, images = data / table.name, data / "images"
    if moved == "a folder per class":
        source = images
        # The same names recur in both classes.
        for number, file in enumerate(sorted(images.iterdir())):
            (images / "ab"[number // 60]).mkdir(exist_ok=True)
            file.rename(images / "ab"[number // 60] / f"{number % 60}.png")
    lookalike.train(source, tmp_path / "whole", **quick)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "write_checkpoint", interrupt)
        lookalike.train(source, tmp_path / "cut", **quick)
    images.rename(tmp_path / "elsewhere")
    command("train", "-o", tmp_path / "cut", "--resume").refused("lookalike relocate")
    assert command("relocate", tmp_path / "cut", tmp_path / "elsewhere").code == 0
    lookalike.train(out=tmp_path / "cut", resume=True)
    torch.testing.assert_close(weights(tmp_path / "whole"), weights(tmp_path / "cut"), rtol=0, atol=0)
