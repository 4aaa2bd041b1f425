"""Killed, terminated, or out of space. The training runs in a process of its own, which really dies."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import sys

import pytest
import torch
from helpers import SPLITTING, as_flags, history, stalled, weights

import lookalike
from lookalike.cli import main
from lookalike.config.recipes import METHODS
from lookalike.training import checkpoint, fitting, job, trainer
from lookalike.training.checkpoint import read_checkpoint, write_checkpoint

pytestmark = pytest.mark.usefixtures("stalling_validation")


def in_own_process(function, *arguments):
    process = multiprocessing.get_context("forkserver").Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def train_until(arguments, last_step, signal_number):
    trainer.validate, step = stalled(trainer.validate), trainer.Trainer._step

    def fatal(self, number, rng):
        if number == last_step:
            os.kill(os.getpid(), signal_number)
        return step(self, number, rng)

    trainer.Trainer._step = fatal
    main(arguments)


def train_and_copy_before_each_rename(arguments, run, copies):
    """Each copy is what a kill at that moment would leave."""
    trainer.validate, numbers = stalled(trainer.validate), itertools.count()

    def copy(event, details):
        if event == "os.rename" and str(details[1]).startswith(str(run)):
            shutil.copytree(run, copies / str(next(numbers)))

    sys.addaudithook(copy)
    main(arguments)


@pytest.fixture
def arguments(table, tiny_dinov2):
    """Eight epochs are sixteen steps."""
    flags = ["--backbone", tiny_dinov2, "--image-size", "42x56", "--dim", 32, "--epochs", 8]
    return [str(item) for item in ("train", table, *flags)]


def settings_for(method):
    return ["--method", method, *as_flags(SPLITTING if method == "adsl" else {"budget.rounds": 4})]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


# The state of those two is a part of ADSL's.
@pytest.mark.parametrize("method", [method for method in METHODS if method not in ("single", "dsl")])
def test_after_sigterm_and_kill_9_resuming_gives_the_unbroken_weights(method, arguments, tmp_path, command):
    arguments += settings_for(method)
    main([*arguments, "-o", str(tmp_path / "whole")])
    assert any(past["split"] for past in history(tmp_path / "whole")) == (method == "adsl")
    arguments += ["-o", str(tmp_path / "cut"), "--resume"]
    # The third step is within the round that splits, and the seventh within a round of clusters.
    for step in (2, 6) if method == "adsl" else (6,):
        assert in_own_process(train_until, arguments, step, signal.SIGTERM) == -signal.SIGTERM
        state = read_checkpoint(tmp_path / "cut/checkpoint.safetensors")["trainer"]
        assert sum(past["steps"] for past in state["history"]) + state["open"]["done"] == step + 1
    if is_killed := method in ("adsl", "auto"):
        assert in_own_process(train_until, arguments, 13, signal.SIGKILL) == -signal.SIGKILL
    assert f"Continuing after step {12 if is_killed else 7}," in command(*arguments).err
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    assert [past["loss"] for past in history(tmp_path / "cut")] == [p["loss"] for p in history(tmp_path / "whole")]


def test_a_kill_during_any_write_can_be_resumed(arguments, tmp_path):
    arguments += ["--method", "single", *as_flags({"budget.rounds": 2, "batch.classes": 4, "budget.steps": 4})]
    whole, copies = tmp_path / "whole", tmp_path / "copies"
    assert in_own_process(train_and_copy_before_each_rename, [*arguments, "-o", str(whole)], whole, copies) == 0
    assert len(list(copies.iterdir())) > 12
    for copy in copies.iterdir():
        main([*arguments, "-o", str(copy), "--resume"])
        assert_same_weights(whole, copy)
        assert {path.name for path in copy.iterdir()} == {path.name for path in whole.iterdir()}


def test_a_kill_while_overwriting_loses_no_part_of_the_old_run(arguments, own_run, tmp_path, monkeypatch):
    arguments += ["--method", "single", *as_flags({"budget.steps": 2}), "--overwrite", "-o"]
    before, copies = {path.name for path in own_run.iterdir()}, tmp_path / "copies"
    assert in_own_process(train_and_copy_before_each_rename, [*arguments, str(own_run)], own_run, copies) == 0
    monkeypatch.setattr(fitting.Fitting, "fit", lambda *arguments: sys.exit(9))
    for copy in sorted(copies.iterdir(), key=lambda path: int(path.name))[: len(before) + 2 : 2]:
        with pytest.raises(SystemExit, match="9"):
            main([*arguments, str(copy)])
        assert {path.name for path in (copy / "replaced").iterdir()} >= before - {".lock", "caches.json"}


def test_a_refit_resumes(arguments, tmp_path):
    arguments += [*settings_for("single"), "--refit", "-o"]
    whole, copies = tmp_path / "whole", tmp_path / "copies"
    assert in_own_process(train_and_copy_before_each_rename, [*arguments, str(whole)], whole, copies) == 0
    refitting = [path for path in copies.glob("*/checkpoint.safetensors") if read_checkpoint(path)["replay"]]
    earliest = min((path.parent for path in refitting), key=lambda path: int(path.name))
    main([*arguments, str(earliest), "--resume"])
    assert_same_weights(whole, earliest)


def test_a_run_that_changed_while_this_command_started_is_refused(arguments, own_run, monkeypatch, command):
    read = job.read_and_split
    monkeypatch.setattr(job, "read_and_split", lambda *given: (os.utime(own_run / "config.toml"), read(*given))[1])
    command(*arguments, "-o", own_run, "--overwrite").refused("Another command wrote")


def test_convolutions_resume_exactly(table, tmp_path):
    flags = ["--backbone", "test_resnet", "--no-pretrained", "--image-size", "32", "--steps", "4"]
    arguments = ["train", str(table), *flags]
    main([*arguments, "-o", str(tmp_path / "whole")])
    assert in_own_process(train_until, [*arguments, "-o", str(tmp_path / "cut")], 1, signal.SIGTERM) < 0
    main([*arguments, "-o", str(tmp_path / "cut"), "--resume"])
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def test_resuming_uses_the_minutes_that_were_left(arguments, tmp_path):
    arguments += ["--minutes", "60", "--method", "single", *as_flags({"budget.rounds": 4})]
    in_own_process(train_until, [*arguments, "-o", str(tmp_path / "early")], 5, signal.SIGKILL)
    late = shutil.copytree(tmp_path / "early", tmp_path / "late") / "checkpoint.safetensors"
    spent = read_checkpoint(late)["seconds"]
    write_checkpoint(late, read_checkpoint(late) | {"seconds": 3600})
    for name, steps in (("early", [4, 4, 4, 4]), ("late", [4, 2, 2, 2])):
        main([*arguments, "-o", str(tmp_path / name), "--resume"])
        assert [past["steps"] for past in history(tmp_path / name)] == steps
    assert spent > 0 and read_checkpoint(late)["seconds"] > 3600


def test_a_long_round_has_checkpoints_of_its_own(arguments, tmp_path, monkeypatch):
    arguments += settings_for("adsl")
    main([*arguments, "-o", str(tmp_path / "whole")])
    written = []
    monkeypatch.setattr(checkpoint, "_MOST_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(checkpoint, "write_checkpoint", lambda path, state: written.append(path))
    main([*arguments, "-o", str(tmp_path / "paused")])
    assert len(written) == 16 + 8
    assert_same_weights(tmp_path / "whole", tmp_path / "paused")


def test_a_full_disk_leaves_the_last_checkpoint(arguments, tmp_path, monkeypatch, command):
    arguments += settings_for("single")
    main([*arguments, "-o", str(tmp_path / "whole")])
    run, sync = tmp_path / "cut", os.fsync

    def full_for_the_second_checkpoint(file):
        if (run / "checkpoint.safetensors").exists() and list(run.glob(".*.partial.safetensors")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_for_the_second_checkpoint)
        command(*arguments, "-o", run).refused("checkpoint.safetensors", "No space left", "--resume")
    assert not list(run.glob(".*.partial*"))
    assert "after step 4" in command(*arguments, "-o", run, "--resume").err
    assert_same_weights(tmp_path / "whole", run)


def test_a_damaged_checkpoint_is_refused(arguments, tmp_path):
    in_own_process(train_until, [*arguments, "-o", str(tmp_path)], 1, signal.SIGTERM)
    os.truncate(tmp_path / "checkpoint.safetensors", 1000)
    with pytest.raises(lookalike.LookalikeError, match="damaged"):
        lookalike.train(out=tmp_path, resume=True)
    (tmp_path / "config.toml").unlink()
    with pytest.raises(lookalike.LookalikeError, match="has lost"):
        lookalike.train(arguments[1], tmp_path, resume=True)
    assert (tmp_path / "checkpoint.safetensors").exists()
