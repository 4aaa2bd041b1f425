"""What makes a step suit a GPU, as far as a CPU can check it: passes, running out of memory, prefetching, float16."""

import itertools
import shutil
import threading
import weakref

import pytest
import torch
from helpers import SPLITTING, weights
from torchrun_worker import watch

import lookalike
from lookalike.networks import devices
from lookalike.networks.stages import TrainableStages
from lookalike.schedules import DynamicSchedule
from lookalike.training import checkpoint, trainer
from lookalike.training.stepping import Stepper

EXACT = {"hardware.precision": "float32", "hardware.device": "cpu", "budget.rounds": 1}
DIVA = {"method": "diva", "objective.queue_batches": 2}
CNN = {"backbone": "test_resnet", "pretrained": False, "image_size": 32, "recipe": "paper"}


@pytest.fixture
def gradients(table, quick, tmp_path_factory):
    def of_two_steps(settings, **options):
        with pytest.MonkeyPatch.context() as patch:
            seen, out = watch(patch.setattr), tmp_path_factory.mktemp("run")
            lookalike.train(table, out, settings=EXACT | settings, **quick | {"steps": 2} | options)
        assert max(gradient.abs().max() for gradient in seen["gradients"][1]) > 1e-3
        return seen["gradients"]

    return of_two_steps


@pytest.mark.parametrize(("settings", "options"), [(DIVA, {}), ({"method": "a-grouping"}, CNN)], ids=["vit", "cnn"])
def test_passes_give_the_gradients_of_the_whole_batch(settings, options, gradients):
    whole, parts = (gradients(settings | {"hardware.images_per_pass": count}, **options) for count in (0, 23))
    torch.testing.assert_close(parts, whole, rtol=1e-3, atol=2e-5)


def test_only_one_pass_holds_its_activations_at_a_time(gradients):
    def most_bytes_held(per_pass):
        alive, peaks = [], [0]

        def note(module, inputs, output):
            if isinstance(module, torch.nn.ReLU) and output.requires_grad:
                alive.append((weakref.ref(output.untyped_storage()), output.nbytes))
                peaks.append(sum(size for storage, size in alive if storage() is not None))

        with torch.nn.modules.module.register_module_forward_hook(note):
            gradients({"method": "single", "hardware.images_per_pass": per_pass}, **CNN)
        return max(peaks)

    assert 0 < most_bytes_held(8) < 0.3 * most_bytes_held(0)


def test_running_out_of_memory_repeats_the_step_in_smaller_passes(gradients, monkeypatch, capsys):
    whole, forward, room = gradients(DIVA), TrainableStages.forward, [20]
    # Made anew each time. One that a hook kept would keep the training alive, and its lease on the cache.
    errors = itertools.cycle([torch.OutOfMemoryError, lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])

    def limited(self, inputs, patches=None):
        """It fails late, in the backward pass, when some gradients are there already."""
        output = forward(self, inputs, patches)
        if output.raw.requires_grad and len(inputs) > room[0]:
            output.raw.register_hook(fail)
        return output

    def fail(gradient):
        raise next(errors)()

    monkeypatch.setattr(TrainableStages, "forward", limited)
    torch.testing.assert_close(gradients(DIVA), whole, rtol=1e-3, atol=2e-5)
    assert "images_per_pass = 16)" in " ".join(capsys.readouterr().err.split())
    room[0] = 0
    with pytest.raises(lookalike.LookalikeError, match="Even one image"):
        gradients({"method": "single", "batch.classes": 2})


@pytest.mark.usefixtures("stalling_validation")
@pytest.mark.parametrize("settings", [DIVA | {"budget.live_views": True}, SPLITTING | {"method": "adsl"}])
def test_prefetching_changes_no_weight(settings, table, quick, tmp_path, monkeypatch):
    settings = settings | {"batch.classes": 4}
    quick, draw, threads = quick | {"steps": 16, "device": "cpu"}, Stepper.draw, []
    lookalike.train(table, tmp_path / "plain", settings=settings, **quick)
    monkeypatch.setattr(trainer, "gains_from_prefetch", lambda *_: True)
    monkeypatch.setattr(Stepper, "draw", lambda *given: threads.append(threading.current_thread()) or draw(*given))
    lookalike.train(table, tmp_path / "ahead", settings=settings, **quick)
    torch.testing.assert_close(weights(tmp_path / "ahead"), weights(tmp_path / "plain"), rtol=0, atol=0)
    assert len(threads) == 16 and 8 <= sum(one is not threading.current_thread() for one in threads) < 16


def test_float16_scales_the_loss_but_not_what_a_schedule_reads(gradients, monkeypatch):
    read, after = [], DynamicSchedule.after_backward
    monkeypatch.setattr(
        DynamicSchedule, "after_backward", lambda own, batch: read.append(batch.output.raw.grad) or after(own, batch)
    )
    exact, half = (gradients({"method": "dsl", "hardware.precision": one})[0] for one in ("float32", "float16"))
    exact, half = (torch.cat([part.flatten() for part in own]) for own in (exact, half))
    assert (half / 2**12 - exact).norm() < 0.05 * exact.norm()
    assert (read[2] - read[0]).norm() < 0.05 * read[0].norm()


def test_float16_gets_over_an_overflow_and_resumes_with_its_scale(table, quick, tmp_path, monkeypatch):
    write = checkpoint.write_checkpoint

    def copying(path, state):
        write(path, state)
        if len(state["trainer"]["history"]) == 1:
            shutil.copytree(path.parent, tmp_path / "cut")

    monkeypatch.setattr(checkpoint, "write_checkpoint", copying)
    monkeypatch.setattr(devices, "_FIRST_LOSS_SCALE", 2.0**22)
    settings = EXACT | {"hardware.precision": "float16", "budget.rounds": 2, "batch.classes": 4}
    lookalike.train(table, tmp_path / "whole", method="single", settings=settings, **quick)
    lookalike.train(out=tmp_path / "cut", resume=True)
    whole, cut = (checkpoint.read_checkpoint(tmp_path / one / "checkpoint.safetensors") for one in ("whole", "cut"))
    assert 2**22 > whole["trainer"]["scaler"]["scale"] == cut["trainer"]["scaler"]["scale"] > 2**10
    torch.testing.assert_close(whole["trainer"]["model"], cut["trainer"]["model"], rtol=0, atol=0)


@pytest.mark.parametrize(("card", "precision"), [((6, 1), "float32"), ((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_each_card_gets_the_precision_that_it_is_quick_at(card, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    assert devices._native_precision(torch.device("cuda")) == precision
