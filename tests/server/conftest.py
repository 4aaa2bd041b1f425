"""Runs to serve, and a browser to visit them with."""

import os
import shutil
import socket
import threading
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import tifffile
import uvicorn
from helpers import scene
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from visiting import MARKUP
from volumes import body, write_series

import lookalike
from lookalike.data.class_names import ClassNames
from lookalike.data.joining import join_cases
from lookalike.server.app import create_app
from lookalike.server.serving import open_service

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def clinic(segmented_run, table, pictures, tmp_path_factory):
    """Two subspaces, masks, full names, columns, a case with awkward texts, and six without a label."""
    folder = tmp_path_factory.mktemp("clinic")
    model = lookalike.load(shutil.copytree(segmented_run, folder / "run"))
    rows = [line.split(",") for line in table.read_text().splitlines()[1:]]
    sexes = "female", "male"
    lines = [
        f"{table.parent / path},{label},{group},{sexes[n // 2 % 2]},{5.0 + 5 * (n // 2 % 20)},{n % 3 * 4 + 2}"
        for n, (path, label, group) in enumerate(rows)
    ]
    for number, name in enumerate(["<b>", *"abcdef"]):
        Image.open(pictures[number * 15]).rotate(180).save(folder / f"{name}.png")
        lines.append(f"{name}.png,,,,," if number else f"{name}.png,{MARKUP},,=1+1,,")
    (folder / "all.csv").write_text("\n".join(["path,label,group,sex,age,size", *lines]))
    model.index(folder / "all.csv", keep_columns=["sex", "age", "size"], include_held_out=True)
    ClassNames((name, f"Spot, {name}") for name in model.classes).write(model.path / "model")
    return model.path


@pytest.fixture(scope="session")
def scans(quick, tmp_path_factory):
    """An untrained model's gallery of three CT series, three slides as cases, and two more as tiles."""
    folder = tmp_path_factory.mktemp("scans")
    for seed in range(3):
        write_series(folder / f"series/ct{seed}", body(seed, 6 if seed else 16).clip(-1000) - 300, uid=f"1.2.{seed}")
    for seed, name in enumerate(["tiles/a", "tiles/b", "whole/c", "whole/d", "whole/e"]):
        (folder / name).parent.mkdir(exist_ok=True)
        tissue = (np.array(scene(seed, (128, 96))) / 2 + (130, 40, 100)).astype(np.uint8)
        said = "Aperio Image Library\n|MPP = 0.5"
        tifffile.imwrite(folder / f"{name}.svs", tissue, tile=(32, 32), description=said, metadata=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookalike.report.page.report_plots", lambda *_: {})
        model = lookalike.run(folder / "tiles", folder / "run", tile_size=32, **quick)
    model.index(folder / "series", case="series")
    with pytest.MonkeyPatch.context() as patch:  # As a model that learned whole slides would join them.
        patch.setattr(
            "lookalike.data.reading.join_cases", lambda data, kind, _, *rest: join_cases(data, kind, True, *rest)
        )
        model.index(folder / "whole")
    return model.path


@pytest.fixture(scope="module")
def serve():
    """From a run to its address. The server runs in a thread, which saves a process's seconds of imports."""

    @contextmanager
    def running(app):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=2))
            (thread := threading.Thread(target=server.run, args=([listener],))).start()
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
            server.should_exit = True
            thread.join()

    with ExitStack() as stack:
        yield lambda run, token=None, max_upload_mb=100, **flags: stack.enter_context(
            running(create_app(open_service(run, **flags), token, max_upload_mb))
        )


@pytest.fixture(scope="module")
def browser():
    """Chromium, or with LOOKALIKE_BROWSER=firefox-esr that."""
    if not (path := shutil.which(name := os.environ.get("LOOKALIKE_BROWSER", "chromium"))):
        pytest.skip(f"{name} is not installed")
    with sync_playwright() as playwright:
        if "firefox" in name:
            yield playwright.firefox.launch(executable_path=path, channel="moz-firefox")
        else:
            yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens an address. No script may fail, nothing may be fetched from elsewhere, and nothing may overflow."""
    pages, faults = [], []

    def visit(address, width=1280, **options):
        page = browser.new_page(viewport={"width": width, "height": 800}, **options)
        page.asked, origin = [], address.partition("#")[0]
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda request: page.asked.append(request.url.removeprefix("blob:")))
        pages.append((page, origin, width))
        page.goto(address)
        return page

    yield visit
    for page, origin, width in pages:
        faults += [url for url in page.asked if not url.startswith((origin, "data:"))]
        faults += ["overflow"] * (page.evaluate("document.documentElement.scrollWidth") > width)
        page.close()
    assert faults == []
