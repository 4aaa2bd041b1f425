"""Choosing a device and a precision, resuming on other hardware, and how often a training builds its network."""

import shutil
from dataclasses import replace

import pytest
import torch
from helpers import weights

import lookalike
from lookalike.config.learners import DEFAULT_LEARNER
from lookalike.config.request import make_request
from lookalike.config.settings import read_config, write_config
from lookalike.data.split_file import read_split, write_split
from lookalike.inference.description import Architecture
from lookalike.networks import devices
from lookalike.networks.backbones.family import fits_float16
from lookalike.networks.backbones.sources import locate
from lookalike.networks.backbones.transformers import Dinov2
from lookalike.networks.devices import Runtime, choose_runtime
from lookalike.networks.opening import device_for_a_second_thread
from lookalike.schedules import SCHEDULES, Schedule
from lookalike.settings import updated
from lookalike.storage.run_folder import RunFolder
from lookalike.training import job
from lookalike.training.checkpoint import Checkpoints
from lookalike.training.stepping import gains_from_prefetch

without_a_gpu = pytest.mark.skipif(devices.best_device() != "cpu", reason="a GPU is present")


@pytest.fixture(scope="module")
def interrupted(table, quick, tmp_path_factory):
    """Stopped after the first of two rounds. It trained in float16, so its checkpoint holds a loss scale."""
    out, save = tmp_path_factory.mktemp("interrupted"), Checkpoints.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", save_and_stop)
        patch.setattr(devices, "_native_precision", lambda device: "float16")
        lookalike.train(table, out, settings={"budget.rounds": 2, "batch.classes": 4}, **quick | {"steps": 4})
    return out


@pytest.fixture
def begun_on_a_gpu(interrupted, tmp_path):
    run = RunFolder(shutil.copytree(interrupted, tmp_path / "run"))
    config = read_config(run.config)
    assert config.hardware.precision == "float16"
    write_config(run.config, updated(config, hardware=updated(config.hardware, device="cuda")))
    return run


@without_a_gpu
@pytest.mark.parametrize("flags", [(), ("--device", "cpu")])
def test_a_run_begun_on_a_gpu_resumes_on_a_cpu(flags, begun_on_a_gpu, command):
    outcome = command("train", "-o", begun_on_a_gpu.path, "--resume", *flags)
    assert outcome.code == 0 and "Continuing after step 2" in outcome.err
    hardware = read_config(begun_on_a_gpu.config).hardware
    assert (hardware.device, hardware.precision) == ("cpu", choose_runtime("cpu").precision)
    assert all(tensor.isfinite().all() for tensor in weights(begun_on_a_gpu.path).values())


@without_a_gpu
def test_a_gpu_that_was_asked_for_is_left_only_on_request(begun_on_a_gpu, command):
    manifest = begun_on_a_gpu.read_manifest()
    manifest.asked["hardware"]["device"] = "cuda"
    begun_on_a_gpu.write_manifest(manifest)
    resume = "train", "-o", begun_on_a_gpu.path, "--resume"
    command(*resume).refused("--device cpu")
    command(*resume, "--device", "cpu", "--seed", 5).refused("other settings: seed")
    assert command(*resume, "--device", "cpu", "--set", "hardware.precision=float32").code == 0
    assert read_config(begun_on_a_gpu.config).hardware.precision == "float32"


def test_a_run_of_an_older_release_resumes_on_its_stored_split(interrupted, tmp_path, command):
    run = RunFolder(shutil.copytree(interrupted, tmp_path / "run"))
    dataset, swapped = read_split(run.split), {"train": "train", "val": "test", "test": "val"}
    dataset.cases = [replace(sample, group="", split=swapped[sample.split]) for sample in dataset.cases]
    write_split(run.split, dataset)
    command("train", "-o", run.path, "--resume").refused("The data have changed")
    run.update_manifest(begun_by="0.2.0")
    assert command("train", "-o", run.path, "--resume").code == 0
    assert read_split(run.split).cases == dataset.cases


def test_float16_is_chosen_only_for_a_network_that_fits_it(monkeypatch):
    monkeypatch.setattr(devices, "_native_precision", lambda device: "float16")
    assert choose_runtime("cpu").precision == "float32"
    assert choose_runtime("cpu", fits_float16=lambda: True).precision == "float16"
    assert choose_runtime("cpu", "float16").precision == "float16"


def test_dinov3_does_not_count_as_fitting_float16_in_any_format(tiny_dinov2):
    assert not fits_float16(Architecture(name="dinov3", family="dinov3", arguments={}))
    for name, fits in {"vit_small_patch16_dinov3": False, "convnext_large": False, "resnet50": True}.items():
        assert fits_float16(locate(name, pretrained=False).architecture) == fits
    assert fits_float16(locate(str(tiny_dinov2), pretrained=True).architecture)


@pytest.mark.parametrize(("learner", "precision"), [(DEFAULT_LEARNER, "float16"), ("convnext_large", "float32")])
def test_float16_must_suit_every_learner(learner, precision, tiny_dinov2, monkeypatch):
    monkeypatch.setattr(devices, "_native_precision", lambda device: "float16")
    request = make_request({"data": {"source": "."}, "backbone": {"name": str(tiny_dinov2)}, "learners": [learner]})
    assert job._runtime_for(request).precision == precision


def test_no_second_thread_uses_the_gpu_of_a_mac():
    cuda, mps = (Runtime(torch.device(name), "float32") for name in ("cuda", "mps"))
    for name in ("fixed", "clustered", "dynamic"):
        assert gains_from_prefetch(cuda, SCHEDULES[name]) and not gains_from_prefetch(mps, SCHEDULES[name])
    assert [device_for_a_second_thread(name) for name in ("mps", "cuda:1")] == ["cpu", "cuda:1"]


def test_a_users_schedule_is_prefetched_only_if_it_says_so():
    cuda = Runtime(torch.device("cuda"), "float32")
    assert not gains_from_prefetch(cuda, type("Mine", (Schedule,), {}))
    assert gains_from_prefetch(cuda, type("Mine", (Schedule,), {"draws_ahead": True}))


def test_a_timed_training_builds_each_network_once(table, quick, tmp_path, monkeypatch):
    """One without weights to count operations, the one to train, the baseline, the fallback, and the saved model."""
    built, build = [], Dinov2.build
    monkeypatch.setattr(Dinov2, "build", lambda *arguments: built.append(1) or build(*arguments))
    lookalike.train(table, tmp_path, minutes=14, **quick | {"steps": 2})
    assert len(built) == 5
