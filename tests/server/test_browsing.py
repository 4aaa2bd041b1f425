"""`serve DATA`: a gallery that fills while it is served."""

import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import client_at, serving
from PIL import Image
from playwright.sync_api import expect
from scipy.ndimage import gaussian_filter
from visiting import give, results

import lookalike
from lookalike.api.browsing import CachedGallery
from lookalike.config.options import BrowseOptions
from lookalike.inference.encoder import Encoder
from lookalike.server.app import create_app
from lookalike.server.serving import open_service
from lookalike.server.workers import Filling
from lookalike.storage.cache import Cache


@pytest.fixture
def folder(pictures, tmp_path):
    return shutil.copytree(pictures[0].parent, tmp_path / "data/scans").parent


@pytest.fixture
def browse(folder, tiny_dinov2, tmp_path):
    options = BrowseOptions(backbone=str(tiny_dinov2), image_size="42x56")
    return lambda hide_names=False: CachedGallery(folder, options, hide_names, "cpu", tmp_path / "cache")


def test_a_search_works_midway_and_a_second_start_embeds_only_what_is_new(browse, folder, pictures, monkeypatch):
    before, first = sorted(folder.rglob("*")), browse()
    paused, go_on = threading.Event(), threading.Event()

    def fill(watch):
        def pausing(done, total):
            watch(done, total)
            if done > 32:
                paused.set()
                go_on.wait(60)

        first.fill(pausing)

    filling = Filling(first.run, fill, lambda: open_service(first.run.path))
    client = TestClient(create_app(filling, None), base_url="http://127.0.0.1")
    assert client.get("/api/progress").json()["is_filling"]
    filling.start()
    assert paused.wait(60)
    found = client.post("/api/search?k=200", content=pictures[0].read_bytes()).json()
    assert 0 < len(found["neighbours"]) < client.get("/api/progress").json()["total"] == len(pictures)
    assert found["votes"] == [{"label": "scans", "share": 1}]
    threading.Timer(0.1, go_on.set).start()
    filling.stop()
    stored = client.get("/api/info").json()["cases"]
    assert 0 < stored < len(pictures)
    assert sorted(folder.rglob("*")) == before

    embedded, encode = [], Encoder.encode_images
    monkeypatch.setattr(Encoder, "encode_images", lambda own, images: embedded.extend(images) or encode(own, images))
    browse().fill(lambda done, total: None)
    assert len(embedded) == len(pictures) - stored
    (folder / "scans" / pictures[0].name).unlink()
    # A server asks for the model as soon as there is a gallery, which at a later start is from the beginning.
    (later := browse()).fill(lambda done, total: later.model())
    assert client.get("/api/info").json()["cases"] == len(pictures) - 1


def test_a_later_start_follows_a_folder_that_grows_and_is_sorted_anew(browse, folder, pictures, tmp_path):
    def filled():
        (browsing := browse()).fill(lambda done, total: None)
        return lookalike.load(browsing.run.path)

    later = [shutil.move(folder / "scans" / one.name, tmp_path) for one in pictures[4:40]]
    for one in pictures[40:]:
        (folder / "scans" / one.name).unlink()
    assert filled().subspace_names == ["content"]
    for path in later:
        shutil.move(path, folder / "scans")
    assert filled().subspace_names == ["content", "appearance"]
    moved = shutil.move(folder / "scans" / pictures[0].name, folder)
    assert [(row["path"], row["label"]) for row in filled().search(moved, 1)] == [(moved, None)]


def test_a_small_folder_ranks_its_slices_as_a_run_does(tiny_dinov2, tmp_path, serve, visit):
    volume = gaussian_filter(np.random.default_rng(0).normal(size=(28, 42, 56, 3)), (3, 12, 12, 0))
    (folder := tmp_path / "slices").mkdir()
    files = [folder / f"{letter}.png" for letter in "abcdefghijklmnopqrstuvwxyz+="]
    for file, pixels in zip(files, 128 + 50 * volume / volume.std(), strict=True):
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)
    options = {"backbone": str(tiny_dinov2), "image_size": "42x56"}
    (browsing := CachedGallery(folder, options, False, "cpu", tmp_path / "cache")).fill(lambda done, total: None)
    models = browsing.model(), lookalike.train(folder, tmp_path / "run", method="untrained", **options)
    served, trained = (vectors @ vectors.T for vectors in (model.embed(files) for model in models))
    pairs = np.triu_indices(len(files), 1)
    assert np.corrcoef(served[pairs], trained[pairs])[0, 1] > 0.9 and np.diag(served, 1).mean() > 0.8
    give(page := visit(serve(browsing.run.path)), files[14])
    assert set(results(page)[:3]) == {file.name for file in files[13:16]}


def test_hidden_names_make_no_labels_of_folders_and_clearing_the_cache_deletes_the_gallery(browse, tmp_path):
    browsing = browse(hide_names=True)
    browsing.fill(lambda done, total: None)
    path = browsing.run.path
    assert open_service(path, hide_names=True).info(1).filters == {}
    Cache(tmp_path / "cache").clear()
    assert path.exists()
    del browsing
    Cache(tmp_path / "cache").clear()
    assert not path.exists()


def test_a_failure_before_the_first_cases_ends_the_server(command, folder):
    with ThreadPoolExecutor(1) as pool:  # The browser of the other tests keeps an event loop running in this thread.
        pool.submit(command, "serve", folder, "--port", 0, "--backbone", folder).result().refused(str(folder))


def test_the_page_of_a_folder(folder, pictures, tiny_dinov2, browser):
    arguments = ["serve", folder, "--port", "0", "--backbone", tiny_dinov2, "--image-size", "42x56"]
    with serving([sys.executable, "-m", "lookalike", *arguments]) as address, browser.new_page() as page:
        progress = {"indexed": 1200, "total": 5000, "is_filling": True, "has_failed": False}
        page.route(lambda url: "/api/progress" in url, lambda route: route.fulfill(json=progress))
        page.goto(address)
        expect(page.locator("#filling")).to_contain_text("1,200 of 5,000", timeout=30_000)
        with client_at(address) as client:
            while (real := client.get("api/progress").json())["is_filling"]:
                page.wait_for_timeout(100)
        # The route stays, since Chromium can lose the requests that are under way when the last one is removed.
        progress.update(real)
        expect(page.locator("#gallery-status")).to_contain_text("120 cases", timeout=30_000)
        expect(page.locator("#filling")).to_be_hidden()
        page.set_input_files("#file", pictures[0])
        expect(page.locator("#neighbours .open").first).to_contain_text(pictures[0].name, timeout=30_000)


@pytest.mark.usefixtures("new_graphs")
def test_the_first_results_do_not_wait_for_the_graph(browse, pictures, monkeypatch):
    monkeypatch.setattr("lookalike.api.browsing._FEWEST_CASES_FOR_A_GRAPH", 1)
    gallery, backends = browse(), []

    def watch(done, total):
        if (gallery.run.gallery / "gallery.json").exists():
            backends.append(type(gallery.model()._encoder.backend).__name__)

    gallery.fill(watch)
    assert backends[0] == "TorchBackend"
    assert set(backends[1:]) == {"GraphBackend"}
    assert min(row["similarity"] for row in gallery.model().search(pictures, k=1)) > 0.999
