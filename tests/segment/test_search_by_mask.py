"""A mask as the region of a search, in the query and in the gallery."""

import numpy as np
import pytest
from PIL import Image

import lookalike


def similarities(rows):
    return {row["path"]: row["similarity"] for row in rows}


def test_a_rectangular_mask_searches_like_its_box(finished_run, pictures, tmp_path, command):
    mask, search = np.zeros((72, 96), bool), ("search", finished_run, pictures[0], "--json")
    Image.fromarray(mask).save(tmp_path / "empty.png")
    mask[11:50, 30:77] = True
    Image.fromarray(mask).save(tmp_path / "box.png")
    boxed, masked, whole = (
        similarities(command(*search, *flags).json())
        for flags in (("--box", "30,11,77,50"), ("--mask", tmp_path / "box.png"), ())
    )
    assert masked == pytest.approx(boxed, abs=1e-5) and masked != pytest.approx(whole, abs=1e-3)
    outcome = command(*search, "--mask", tmp_path / "empty.png")
    assert similarities(outcome.json()) == pytest.approx(whole, abs=1e-4) and "mask is empty" in outcome.err

    Image.fromarray(mask.T).save(tmp_path / "turned.png")
    command(*search, "--mask", tmp_path / "turned.png").refused("72×96")
    command(*search, "--mask", tmp_path).refused("no usable mask")
    command("search", finished_run, *pictures[:2], "--mask", tmp_path / "box.png").refused("2 queries")
    command(*search, "--mask", tmp_path / "box.png", "--box", "1,1,9,9").refused("alone")
    command(*search, "--gallery-masks", tmp_path).refused("no mask of the gallery")
    command(*search, "--mask", "auto").refused("segment train")


def test_masks_on_both_sides_give_a_symmetric_similarity(finished_run, pictures, masks):
    model = lookalike.load(finished_run)
    first = model.search(pictures[0])[0]["path"]
    both = {"mask": masks, "gallery_masks": masks, "k": 1000, "exact": True}
    (own, *_), other = (rows := model.search(first, **both)), rows[5]
    assert own["path"] == first and own["similarity"] == pytest.approx(1, abs=1e-3)
    assert similarities(model.search(other["path"], **both))[first] == pytest.approx(other["similarity"], abs=1e-3)
    assert similarities(model.search(first, mask=masks, k=1000))[first] < 0.999
