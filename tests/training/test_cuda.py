"""The CUDA path, with generated images and random weights. All but the first test need a GPU."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, SPLITTING, as_flags, history, scene, torchrun
from torchrun_worker import watch

import lookalike
from lookalike.cache.images import ImageCache
from lookalike.cli import main
from lookalike.config.recipes import METHODS
from lookalike.data.split_file import read_split
from lookalike.data.views import Views, ViewSettings
from lookalike.io.pictures import read_picture
from lookalike.networks.devices import Runtime
from lookalike.networks.pixels import Pixels, cut_views
from lookalike.storage.cache import Cache
from lookalike.training import checkpoint, trainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
RESNET = {"backbone": "test_resnet", "pretrained": False, "stage": 2, "image_size": "48x64"}


@pytest.mark.parametrize("size", [(20, 30), (100, 120)])
def test_views_cut_by_matrices_are_pillows(size):
    views, image = Views(ViewSettings(image_size=size)), scene(0)
    canvas = torch.full((8, 90, 110, 3), 255, dtype=torch.uint8)
    canvas[:, :72, :96] = torch.tensor(np.array(image))
    boxes = torch.tensor([views.training_box(96, 72, np.random.default_rng(seed)) for seed in range(8)])
    expected = np.stack([views.training_view(image, np.random.default_rng(seed)) for seed in range(8)])
    assert (
        np.abs(cut_views(canvas, torch.tensor([[96, 72]] * 8), boxes, *size).numpy() - expected.astype(int)).max() <= 1
    )


@needs_gpu
def test_the_gpu_augments_images_of_mixed_sizes_as_the_cpu_does(tmp_path):
    for seed, size in enumerate([(96, 72), (50, 80), (64, 64)]):
        scene(seed, size).save(tmp_path / f"{seed}.png")
    images = ImageCache(sorted(tmp_path.glob("*.png")), Views(ViewSettings(image_size=48)), Cache(tmp_path / "cache"))
    on_cpu, on_gpu = (
        Pixels(images, Runtime(torch.device(name), "float32")).augmented([0, 1, 2], np.random.default_rng(0).spawn(3))
        for name in ("cpu", "cuda")
    )
    assert on_gpu.is_cuda
    assert (on_gpu.cpu().int() - on_cpu).abs().max() <= 1


@needs_gpu
@pytest.mark.usefixtures("stalling_validation")
@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("method", METHODS)
def test_no_step_waits_for_the_gpu(method, recipe, table, quick, tmp_path, monkeypatch):
    step = trainer.Trainer._step

    def strict(self, *arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return step(self, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(trainer.Trainer, "_step", strict)
    options = quick | (RESNET if recipe == "paper" else {})
    settings = SPLITTING if method in ("adsl", "dsl") else {"budget.rounds": 3}
    lookalike.train(table, tmp_path, method=method, recipe=recipe, settings=settings, **options)
    assert 'device = "cuda"' in (tmp_path / "config.toml").read_text()
    assert np.isfinite([past["loss"] for past in history(tmp_path)]).all()


@needs_gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_it_learns_in_half_precision_and_the_model_embeds_alike_on_a_cpu(precision, table, tmp_path):
    settings = {"backbone.neck": 0, "optimiser.rate": 3e-3, "budget.rounds": 1, "hardware.precision": precision}
    scores = []
    for steps in (1, 150):
        run = tmp_path / str(steps)
        model = lookalike.train(table, run, steps=steps, settings=settings, method="single", **RESNET)
        samples = [sample for sample in read_split(run / "split.csv").cases if sample.split == "train"]
        vectors = model.embed(sample.path for sample in samples)
        scores.append(lookalike.score(vectors, [sample.label for sample in samples])["map_at_r"])
    assert scores[1] > scores[0] + 0.15
    np.testing.assert_allclose(lookalike.load(run, device="cpu").embed(s.path for s in samples), vectors, atol=2e-5)


@needs_gpu
def test_a_step_that_does_not_fit_is_cut_into_passes(table, tmp_path, capfd):
    """ResNet-50 keeps about 80 MB for each image of 224 pixels, so a batch of 64 needs more than 5 GB."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.mem_get_info()[1])
    try:
        settings = {"hardware.precision": "float32", "batch.classes": 8, "backbone.stage": 0}
        options = {"method": "single", "recipe": "paper", "backbone": "resnet50", "pretrained": False, "steps": 3}
        lookalike.train(table, tmp_path, settings=settings, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in capfd.readouterr().err


@needs_gpu
def test_evaluating_explaining_and_segmenting(table, quick, pictures, masks, tmp_path, command):
    model = lookalike.train(table, tmp_path, **quick)
    assert 0 < command("evaluate", tmp_path, "--json").json()["recall_at_4"] <= 1
    first, second = model.embed(pictures[:2])
    assert model.explain(*pictures[:2]).similarity == pytest.approx(first @ second, abs=1e-3)
    model.segment.train(masks, steps=20, encoder="none", settings={"width": 4})
    assert model.segment.mask(pictures[0]).shape == (72, 96)


@needs_gpu
@pytest.mark.usefixtures("stalling_validation")
def test_resuming_across_a_split(table, quick, tmp_path, monkeypatch):
    write = checkpoint.write_checkpoint

    def copying(path, state):
        write(path, state)
        if len(state["trainer"]["history"]) == 3:
            shutil.copytree(path.parent, tmp_path / "cut")

    monkeypatch.setattr(checkpoint, "write_checkpoint", copying)
    lookalike.train(table, tmp_path / "whole", method="adsl", settings=SPLITTING, **quick)
    assert len(lookalike.train(out=tmp_path / "cut", resume=True).subspace_sizes) == 2
    losses = [[past["loss"] for past in history(tmp_path / name)] for name in ("whole", "cut")]
    np.testing.assert_allclose(*losses, rtol=0.02)


@needs_gpu
def test_torchrun_on_nccl(table, quick_flags, tmp_path):
    result = torchrun("gpu", "-m", "lookalike", "train", table, "-o", tmp_path, "--method", "diva", *quick_flags)
    assert result.returncode == 0, result.stderr
    assert sum(past["steps"] for past in history(tmp_path)) == 12


@needs_gpu
def test_two_processes_on_one_gpu_give_the_gradients_of_one(table, quick_flags, tmp_path, monkeypatch):
    settings = as_flags(SPLITTING | {"hardware.precision": "float32"})
    arguments = ["train", str(table), "--method", "adsl", *quick_flags, *settings, "-o"]
    (tmp_path / "plan.json").write_text(json.dumps({"adsl": [*arguments, str(tmp_path / "ranks")]}))
    result = torchrun(2, ROOT / "tests/torchrun_worker.py", tmp_path / "plan.json")
    assert result.returncode == 0, result.stderr
    alone = watch(monkeypatch.setattr)
    main([*arguments, str(tmp_path / "alone")])
    seen = torch.load(tmp_path / "adsl-1.pt", weights_only=False)
    torch.testing.assert_close(seen["gradients"], alone["gradients"], rtol=1e-2, atol=1e-3)
    assert len(seen["state"]["sizes"]) == 2


@needs_gpu
def test_training_leaves_the_callers_generator_alone(table, quick, tmp_path):
    state = torch.cuda.get_rng_state()
    lookalike.train(table, tmp_path, **quick)
    assert torch.equal(state, torch.cuda.get_rng_state())


@needs_gpu
def test_float32_is_not_tf32_even_if_the_caller_allows_that(table, pictures, tmp_path, monkeypatch):
    lookalike.train(table, tmp_path, backbone="resnet18", pretrained=False, image_size=96, steps=20, method="single")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    on_cpu, on_gpu = (lookalike.load(tmp_path, device=device) for device in ("cpu", "cuda"))
    expected, encoder = on_cpu.embed(pictures), on_gpu._encoder
    np.testing.assert_allclose(on_gpu.embed(pictures), expected, atol=3e-6)
    assert torch.backends.cuda.matmul.allow_tf32
    pixels = np.stack([encoder.views.evaluation_view(read_picture(one, encoder.views).reduced) for one in pictures])
    assert np.abs(encoder.network(torch.tensor(pixels)).joined().detach().cpu().numpy() - expected).max() > 1e-5
