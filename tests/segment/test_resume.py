"""The segmenter trains on the embedding's loop, and so stops and resumes as that does."""

import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from lookalike.storage.versions import read_json
from lookalike.training.checkpoint import read_checkpoint, write_checkpoint
from lookalike.training.supervised import SupervisedLoop

SMALL = "--encoder", "none", "--set", "width=2", "--image-size", 32

pytestmark = pytest.mark.usefixtures("undrawn_masks", "no_segmenter_graph")


def terminated_in(step, command, *arguments):
    def fatal(self, number, rng, usual=SupervisedLoop._step):
        if number == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return usual(self, number, rng)

    handler = signal.signal(signal.SIGTERM, lambda *_: None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SupervisedLoop, "_step", fatal)
        outcome = command("segment", "train", *arguments)
    signal.signal(signal.SIGTERM, handler)
    assert outcome.code == 128 + signal.SIGTERM, outcome.err


def test_resuming_gives_the_unbroken_segmenter(own_run, masks, tmp_path, command):
    flags = *SMALL, "--steps", 12, "--masks", masks, "--background-class", "plain"
    whole = shutil.copytree(own_run, tmp_path / "whole")
    record = command("segment", "train", whole, *flags, "--json").json()
    terminated_in(4, command, own_run, *flags)
    command("segment", "train", own_run, "--resume", "--seed", 1).refused("other settings", "seed")
    fewer = shutil.copytree(masks, tmp_path / "fewer", ignore=shutil.ignore_patterns("*a_mask.png"))
    command("segment", "train", own_run, "--resume", "--masks", fewer).refused("masks have changed")
    terminated_in(9, command, own_run, *flags, "--resume")

    resumed = command("segment", "train", own_run, "--resume", "--json")
    assert "Continuing after step 10" in resumed.err and resumed.json() == record
    first, second = (load_file(run / "segmenter/weights.safetensors") for run in (whole, own_run))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert read_json(own_run / "segmenter/segmenter.json", "segmenter") == read_json(
        whole / "segmenter/segmenter.json", "segmenter"
    )
    assert {path.name for path in own_run.iterdir()} == {path.name for path in whole.iterdir()}
    assert "already trained" in command("segment", "train", own_run, "--resume").err


def test_resuming_remembers_the_drawn_masks(own_run, masks, tmp_path, command):
    drawn = shutil.copytree(masks, tmp_path / "drawn", ignore=shutil.ignore_patterns("*b_mask.png", "*[2-9]a_*"))
    whole, flags = shutil.copytree(own_run, tmp_path / "whole"), (*SMALL, "--steps", 6, "--learn-from", drawn)
    record = command("segment", "train", whole, *flags, "--json").json()
    terminated_in(2, command, own_run, *flags)
    command("segment", "train", own_run, "--resume", "--learn-from", masks).refused("masks have changed")
    assert command("segment", "train", own_run, "--resume", "--json").json() == record
    first, second = (load_file(run / "segmenter/weights.safetensors") for run in (whole, own_run))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_timed_training_resumes_with_the_minutes_that_were_left(own_run, command):
    terminated_in(4, command, own_run, *SMALL, "--steps", 60, "--minutes", 60)
    file = own_run / "segmenter-checkpoint.safetensors"
    write_checkpoint(file, read_checkpoint(file) | {"seconds": 3600})
    late = command("segment", "train", own_run, "--resume", "--json")
    assert late.json()["steps"] == 5 + 11 * 2
    assert "time for only 27 training steps" in late.err


def test_resuming_means_the_latest_training_even_before_its_first_step(own_run, command):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    assert command("segment", "train", own_run, *SMALL, "--steps", 2).code == 0
    command("segment", "train", own_run, "--steps", 4, "--resume").refused("other settings", "steps")
    terminated_in(1, command, own_run, *SMALL, "--steps", 3, "--overwrite")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookalike.segment.trainer.maps_until", interrupt)
        assert "--resume" in command("segment", "train", own_run, *SMALL, "--steps", 4, "--overwrite").err
    assert command("segment", "train", own_run, "--resume", "--json").json()["steps"] == 4
