import json
import shutil

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

import lookalike
from lookalike.networks.backbones import hub
from lookalike.objectives.supervised import MetricObjective
from lookalike.storage.run_folder import locked
from lookalike.training.checkpoint import read_checkpoint


@pytest.fixture
def folders(table, tmp_path):
    """Make a folder per class, with the given numbers of images."""

    def make(**counts):
        images = iter(sorted((table.parent / "images").iterdir()))
        for label, count in counts.items():
            (tmp_path / "data" / label).mkdir(parents=True)
            for _ in range(count):
                shutil.copy(next(images), tmp_path / "data" / label)
        return tmp_path / "data"

    return make


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--label", "diagnosis"], ["diagnosis", "path, label, group"]),
        (["--backbone", "resnet5O"], ["Unknown backbone", "resnet50"]),
        (["--method", "adls"], ["Unknown method", "adsl"]),
        (["--head", "nowhere:Head"], ["Cannot import nowhere"]),
        (["--set", "batch.size=3"], ["batch.size", "per_class"]),
        (["--set", "head=gate"], ["head.name"]),
        (["--minutes", "0"], ["minutes", "greater than 0"]),
        (["--device", "tpu"], ["tpu", "--device"]),
        (["--config", "nowhere.toml"], ["nowhere.toml"]),
        (["--images", "nowhere"], ["nowhere", "--images"]),
        (["--epochs", "many"], ["many"]),
    ],
)
def test_a_wrong_option_is_named_and_writes_nothing(flags, words, table, tmp_path, command):
    command("run", table, "-o", tmp_path / "run", *flags).refused(*words)
    assert not (tmp_path / "run").exists()


def test_a_missing_folder(tmp_path, command):
    command("run", tmp_path / "scans", "-o", tmp_path / "run").refused("scans does not exist")


def test_one_class(folders, tmp_path, command):
    command("run", folders(a=20), "-o", tmp_path / "run").refused("only one class")


def test_a_class_of_one_image_is_named(folders, quick_flags, tmp_path, command, undrawn_plots):
    data = folders(a=20, rare=1, b=20)
    outcome = command("run", data, "-o", tmp_path / "run", *quick_flags)
    assert outcome.code == 0
    assert "only one image cannot be learned or scored: rare" in outcome.err
    shutil.rmtree(data / "b")
    command("run", data, "-o", tmp_path / "other", *quick_flags).refused("only one image: rare")


def test_no_network(table, tmp_path, monkeypatch, command):
    def offline(*arguments, **options):
        raise LocalEntryNotFoundError("offline")

    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(hub, "hf_hub_download", offline)
    command("run", table, "-o", tmp_path / "run").refused("Cannot download", "--no-pretrained")


def test_unreadable_images_are_listed_and_many_stop_the_run(folders, quick_flags, tmp_path, command):
    data = folders(a=20, b=20)
    (data / "a/cut.png").write_bytes((data / "a/case000a.png").read_bytes()[:200])
    outcome = command("train", data, "-o", tmp_path / "run", *quick_flags)
    assert outcome.code == 0
    assert "cut.png (damaged" in outcome.err
    for number in range(8):
        (data / f"b/{number}.jpg").write_text("not an image")
    command("train", data, "-o", tmp_path / "other", *quick_flags).refused("9 of 49", "too many")


def test_a_nan_loss_keeps_the_last_good_checkpoint_and_the_old_run(
    finished_run, table, quick_flags, tmp_path, monkeypatch, command
):
    run, forward, calls = shutil.copytree(finished_run, tmp_path / "run"), MetricObjective.forward, []

    def failing(self, batch):
        calls.append(1)
        return forward(self, batch) * (float("nan") if len(calls) > 6 else 1)

    monkeypatch.setattr(MetricObjective, "forward", failing)
    command("train", table, "-o", run, *quick_flags, "--set", "budget.rounds=3", "--overwrite").refused(
        "NaN", "round 2"
    )
    assert all(
        tensor.isfinite().all()
        for tensor in read_checkpoint(run / "checkpoint.safetensors")["trainer"]["model"].values()
    )
    assert lookalike.load(run / "replaced").subspace_sizes == [16, 16]


def test_an_existing_output_is_kept(finished_run, table, quick_flags, tmp_path, command):
    command("run", table, "-o", finished_run).refused("already exists", "--overwrite")
    (tmp_path / "thesis.tex").write_text("mine")
    command("run", table, "-o", tmp_path, "--overwrite").refused("not a run")
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "notes.txt").write_text("mine")
    command("train", table, "-o", run, "--overwrite", "--label", "nothing").refused("nothing")
    assert lookalike.load(run).subspace_sizes == [16, 16]
    assert command("train", table, "-o", run, "--overwrite", *quick_flags).code == 0
    assert lookalike.load(run).subspace_sizes == [16, 16]
    assert (run / "notes.txt").read_text() == "mine"
    assert not (run / "report.html").exists()


def test_two_commands_cannot_write_one_run(table, quick_flags, tmp_path, command):
    with locked(tmp_path):
        command("train", table, "-o", tmp_path, *quick_flags).refused("Another command")


def test_a_newer_or_damaged_model_is_refused(finished_run, tmp_path):
    model = shutil.copytree(finished_run / "model", tmp_path / "model")
    (model / "weights.safetensors").write_bytes(b"cut")
    with pytest.raises(lookalike.LookalikeError, match="damaged"):
        lookalike.load(model)
    (model / "model.json").write_text(
        json.dumps(json.loads((model / "model.json").read_text()) | {"format_version": 99})
    )
    with pytest.raises(lookalike.LookalikeError, match="Upgrade"):
        lookalike.load(model)


def test_resume_never_replaces_a_finished_model(own_run, table, quick_flags, command):
    (own_run / "config.toml").unlink()
    command("train", table, "-o", own_run, "--resume", *quick_flags).refused("cannot be resumed", "config.toml")
    (own_run / "checkpoint.safetensors").unlink()
    command("train", table, "-o", own_run, "--resume", *quick_flags).refused("--overwrite")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("predict RUN a.dcm b.gif", ["'b.gif'", "`lookalike predict` takes only RUN DATA", "in one folder"]),
        ("predict RUN --level 0.9 a.dcm b.gif", ["'b.gif'", "in one folder"]),
        ("segment predict RUN a.png b.png -o masks", ["`lookalike segment predict` takes only RUN DATA"]),
        ("explain RUN a.png b.png c.png", ["'c.png'", "takes only RUN A B"]),
        ("demo data", ["'data'", "takes no arguments"]),
        ("run data -o new --keep-columns site age", ["`--keep-columns site --keep-columns age`"]),
        ("run data --keep-columns=site age -o new", ["`--keep-columns site --keep-columns age`"]),
        ("remove RUN --group p1 p2", ["`--group p1 --group p2`"]),
        ("explain RUN a.png b.png --concept hair 1 ink 1", ["Repeat --concept for each set of 2 values"]),
        ("run data -o new --grades mild severe", ["'severe'", "--grades takes one value", "commas"]),
        ("run data -o new --lable dx", ["--lable", "--label"]),
    ],
)
def test_words_that_a_command_does_not_expect_get_advice(words, advice, command):
    command(*words.split()).refused(*advice)
