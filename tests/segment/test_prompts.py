"""Masks from a box or a click. Where the logic is tested, a threshold within the box stands in for SAM."""

import nibabel
import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from scipy import ndimage
from volumes import as_nifti

import lookalike
from lookalike.metrics.overlap import dice
from lookalike.segment.prompts import sharpened
from lookalike.segment.sam import DEFAULT_SAM, Prompt, Sam


def test_the_published_sam_outlines_what_is_pointed_at(finished_run, tmp_path, command):
    if not isinstance(try_to_load_from_cache(DEFAULT_SAM, "model.safetensors"), str):
        pytest.skip("SAM has not been downloaded")
    rows, columns = np.indices((120, 200))
    discs = [np.hypot(rows - y, columns - x) < 22 for x, y in ((40, 80), (150, 35))]
    (tmp_path / "data").mkdir()
    Image.fromarray(np.uint8(40 + 180 * (discs[0] | discs[1]))).save(image := tmp_path / "data/a.png")
    for disc, flags in zip(discs, (("--box", "16,56,64,104"), ("--click", "150,35")), strict=True):
        (row,) = command(
            "segment", "predict", finished_run, image, "-o", tmp_path / flags[0][2:], *flags, "--json"
        ).json()
        assert dice(np.asarray(Image.open(row["mask"])) > 0, disc) > 0.9


def test_sam_loads_from_a_folder(tmp_path, monkeypatch):
    from transformers import Sam2Config, Sam2Model

    stages = {"blocks_per_stage": [1] * 4, "embed_dim_per_stage": [8, 16, 32, 64], "global_attention_blocks": []}
    vision = {
        "backbone_config": {"model_type": "sam2_hiera_det_model", "hidden_size": 8, **stages},
        "backbone_channel_list": [64, 32, 16, 8],
        "fpn_hidden_size": 32,
    }
    decoder = {"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2}
    config = Sam2Config(vision_config=vision, prompt_encoder_config={"hidden_size": 32}, mask_decoder_config=decoder)
    Sam2Model(config).save_pretrained(tmp_path / "sam")
    monkeypatch.setenv("LOOKALIKE_SAM", str(tmp_path / "sam"))
    embedding = (sam := Sam("cpu")).embed(Image.new("RGB", (30, 20), "red"))
    boxed, clicked = (
        sam.outline(embedding, Prompt((0.1, 0.1, 0.5, 0.5), clicks)) for clicks in ((), [(0.2, 0.2, False)])
    )
    assert boxed.shape == (128, 128) and (boxed != clicked).any()
    monkeypatch.setenv("LOOKALIKE_SAM", str(tmp_path))
    with pytest.raises(lookalike.LookalikeError, match="LOOKALIKE_SAM"):
        Sam("cpu")


@pytest.mark.usefixtures("stand_in_for_sam")
@pytest.mark.parametrize("codes", ["LPS", "SRA"])
def test_a_box_is_carried_until_its_object_ends(codes, finished_run, tmp_path, command):
    slices, rows, columns = np.indices((14, 32, 64))
    ball, other = (
        np.sqrt((3 * (slices - z)) ** 2 + (rows - 12) ** 2 + ((columns - 20) / 2) ** 2) < r
        for z, r in ((4, 8), (11, 5))
    )
    (tmp_path / "data").mkdir()
    noise = np.random.default_rng(0).normal(size=ball.shape)
    as_nifti(np.float32(100 - 80 * (ball | other) + noise), codes).to_filename(file := tmp_path / "data/a.nii")
    predict = "segment", "predict", finished_run, file, "-o", tmp_path / "out", "--box", "2,6,40,44"
    command(*predict).refused("--slice", "1 to 14")
    command(*predict, "--slice", 0).refused("1 to 14")
    (row,) = (outcome := command(*predict, "--slice", 5, "--json")).json()
    assert "5 slices, from 3 to 7." in outcome.err
    assert dice(nibabel.load(row["mask"]).get_fdata() > 0, as_nifti(np.uint8(ball), codes).get_fdata() > 0) > 0.93


@pytest.mark.usefixtures("stand_in_for_sam")
def test_bad_prompts_are_refused(finished_run, pictures, tmp_path, command, monkeypatch):
    predict = "segment", "predict", finished_run, "-o", tmp_path / "out"
    for flags, word in (
        (("--box", "9,9,3,3"), "left, top"),
        (("--box", "a"), "numbers"),
        (("--box", "100,0,120,20"), "96×72"),
        (("--click-outside", "3,3"), "--click"),
        (("--slice", 2), "--box"),
    ):
        command(*predict, pictures[0], *flags).refused(word)
    command(*predict, pictures[0].parent, "--box", "1,1,9,9").refused("one image")
    monkeypatch.setattr("lookalike.segment.sam.find_spec", lambda name: None)
    command(*predict, pictures[0], "--box", "1,1,9,9").refused("[sam]")


@pytest.mark.usefixtures("stand_in_for_sam", "undrawn_masks", "no_segmenter_graph")
def test_sharpening_moves_a_rough_edge_to_the_object(own_run, pictures, masks, command):
    truth = np.asarray(Image.open(masks / f"{pictures[0].stem}_mask.png")) > 0
    rough = ndimage.gaussian_filter(truth.astype(np.float32), 8)
    sharp = sharpened(Sam(None), Image.open(pictures[0]), rough[None] / rough.max(), 0.3)[0]
    assert dice(sharp > 0.3, truth) > dice(rough / rough.max() > 0.3, truth) + 0.1
    flags = "--steps", 1, "--encoder", "none", "--set", "width=2", "--sharpen", "--json"
    record = command("segment", "train", own_run, *flags).json()
    assert 0 < record["sharpened"] <= record["proxies"] and "SAM sharpened" in (own_run / "report.html").read_text()
