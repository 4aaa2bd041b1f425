"""Searching a case's own slide or video, and a video as the page's query."""

import numpy as np
import pytest
import tifffile
from fastapi.testclient import TestClient
from helpers import scene
from playwright.sync_api import expect
from videos import write_video
from visiting import give, results, search_by

import lookalike
from lookalike.gallery.store import case_id
from lookalike.server.app import create_app
from lookalike.server.serving import open_service


@pytest.mark.parametrize("region", [{}, {"box": [0, 0, 0.5, 0.5]}])
def test_a_tile_finds_its_own_slide_only_when_asked(scans, region):
    client = TestClient(create_app(open_service(scans), None), "http://127.0.0.1")
    route = f"/api/cases/{case_id(scans.parent / 'tiles/a.svs/tile_32_32_32_32')}/search"
    for asked, own in (({}, 0), ({"include_own_group": True}, 11)):
        found = client.get(route, params={"k": 40} | asked | region).json()
        assert sum(case["name"].startswith("a.svs") for case in found["neighbours"]) == own
        assert found["has_own_group"] == bool(own)


def test_a_gallery_of_one_slide_works(quick, tmp_path, no_plots, serve, visit):
    (tmp_path / "data").mkdir()
    tissue = (np.array(scene(0, (128, 96))) / 2 + (130, 40, 100)).astype(np.uint8)
    tifffile.imwrite(slide := tmp_path / "data/a.tif", tissue, tile=(32, 32))
    model = lookalike.run(slide.parent, tmp_path / "run", tile_size=32, slide_microns=0.5, **quick)
    assert len(model.search(slide / "tile_0_0_32_32", 40)) == 12
    page = visit(serve(model.path) + search_by(slide / "tile_0_0_32_32") + "&k=40")
    assert "a.tif at 0, 0" not in results(page, 11)
    expect(page.locator("#results-status")).to_contain_text("including the query\u2019s own slide")
    expect(page.locator("#error")).to_be_hidden()


def test_the_page_takes_a_video_and_names_seconds(finished_run, tmp_path, serve, visit):
    for seed, name in enumerate("ab"):
        write_video(tmp_path / f"data/{name}.mp4", [scene(10 * seed + n) for n in range(4)], rate=2)
    lookalike.load(finished_run / "model").index(tmp_path / "data", out=tmp_path / "run")
    page = visit(serve(tmp_path / "run") + search_by(tmp_path / "data/a.mp4/frame_00000500ms"))
    assert results(page, 4) == ["b.mp4"] * 4
    places = page.locator("#neighbours .open small:nth-of-type(2)")
    assert sorted(places.all_text_contents()) == [f"frame at {time} s" for time in ("0", "0.5", "1", "1.5")]
    page.locator("#own-group").evaluate("(box) => { box.closest('details').open = true; }")
    page.check("#own-group")
    assert ("a.mp4", "frame at 1 s") in zip(results(page, 7), places.all_text_contents(), strict=True)
    give(page, tmp_path / "data/b.mp4")
    results(page, 8)
    page.locator("#neighbours .open").first.click()
    expect(page.locator("#side-a .place")).to_contain_text("Frame at ")
    evidence = lookalike.load(tmp_path / "run").evidence(tmp_path / "data/b.mp4", classes="plain")
    mapped = page.request.post(
        page.url.partition("#")[0] + "api/evidence?name=plain", data=(tmp_path / "data/b.mp4").read_bytes()
    ).json()
    assert mapped["image"] == evidence.image["number"] and np.allclose(mapped["map"], evidence.maps[0], atol=1e-4)

    page = visit(page.url.partition("#")[0])
    page.get_by_label("Enlarge a.mp4, frame at 1 s").click()
    expect(place := page.locator("#case .place")).to_have_text("Frame at 1 s (3 of 4)")
    page.locator("#case").get_by_text("Play").click()
    expect(place).to_have_text("Frame at 0 s (1 of 4)")
