"""The limit on uploads, the memory that they share, and senders that misbehave."""

import asyncio
import io
import mimetypes
import socket
import threading
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
import uvicorn
from fastapi.testclient import TestClient
from helpers import scene, write_dicom
from PIL import Image

from lookalike.server import uploads
from lookalike.server.app import create_app
from lookalike.server.serving import open_service


@pytest.fixture(scope="module")
def service(finished_run):
    return open_service(finished_run)


def client_of(service, **options):
    return TestClient(create_app(service, None, **options), base_url="http://localhost")


def test_a_mammogram_of_56_mb_is_accepted(service, tmp_path):
    pixels = np.tile(np.arange(4728, dtype=np.uint16), (5928, 1))
    content = write_dicom(tmp_path / "mammogram.dcm", pixels).read_bytes()
    assert len(content) > 56e6
    view = client_of(service).post("/api/view", content=content)
    assert Image.open(io.BytesIO(view.content)).size == (718, 900)


def test_the_limit_is_a_setting_and_is_named(service, finished_run, command):
    client = client_of(service, max_upload_mb=0.5)
    assert client.get("/api/info").json()["most_upload_bytes"] == 500_000
    assert client.post("/api/search", content=bytes(500_000)).status_code == 400
    for content in (bytes(500_001), iter([bytes(300_000)] * 2)):
        refusal = client.post("/api/search", content=content)
        assert refusal.status_code == 413
        assert "0.5 MB" in refusal.text and "--max-upload-mb" in refusal.text
    for limit in ("0", "nan", "inf"):
        command("serve", finished_run, "--max-upload-mb", limit).refused("--max-upload-mb")


@pytest.mark.parametrize(("length", "code"), [("abc", 400), ("-1", 400), ("1e3", 400), ("", 400), ("9" * 5000, 413)])
def test_a_malformed_length_is_refused(length, code, service):
    assert client_of(service).post("/api/view", content=b"x", headers={"content-length": length}).status_code == code


def test_many_clients_share_the_room_of_two(service, monkeypatch):
    held, most = set(), []

    async def body(number):
        held.add(number)
        most.append(len(held))
        for _ in range(3):
            yield bytes([number]) * 300
            await asyncio.sleep(0.002)

    def view(self, content, shown):
        held.remove(content[0])
        return content

    async def upload_all():
        transport = httpx.ASGITransport(create_app(service, None, max_upload_mb=0.001))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await asyncio.gather(*(client.post("/api/view", content=body(number)) for number in range(20)))

    monkeypatch.setattr(type(service.pictures), "view", view)
    assert [answer.content for answer in asyncio.run(upload_all())] == [bytes([number]) * 900 for number in range(20)]
    assert max(most) == 2


@contextmanager
def listening(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()
        finally:
            server.should_exit = True
            thread.join()


def test_broken_and_stalled_uploads_give_up_their_room_without_a_traceback(service, pictures, monkeypatch, caplog):
    def begun(length):
        sender = socket.create_connection(address, timeout=60)
        sender.sendall(f"POST /api/view HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\nstart".encode())
        return sender

    monkeypatch.setattr(uploads, "_SECONDS_OF_SILENCE", 0.5)
    with listening(create_app(service, None, max_upload_mb=1)) as address:
        for _ in range(3):
            begun(10**6).close()
        for length, code in ((10**6, b" 408 "), (10**6, b" 408 "), ("many", b" 400 ")):
            with begun(length) as sender:
                assert code in sender.recv(100)
        url = f"http://127.0.0.1:{address[1]}/api/view"
        assert httpx.post(url, content=pictures[0].read_bytes(), timeout=60, trust_env=False).status_code == 200
    assert not [record for record in caplog.records if record.exc_info]


def test_the_page_has_its_media_types_whatever_the_registry_says(service, monkeypatch):
    mimetypes.init()
    for suffix in (".js", ".css", ".html"):
        monkeypatch.setitem(mimetypes.types_map, suffix, "text/plain")
    assert mimetypes.guess_type("page.js")[0] == "text/plain"
    client = client_of(service)
    for route, kind in (("/", "html"), ("/search.js", "javascript"), ("/style.css", "css")):
        assert client.get(route).headers["content-type"] == f"text/{kind}; charset=utf-8"


def test_an_uploaded_clip_is_explained_and_shown_frame_by_frame(service):
    frames, content = [scene(seed) for seed in range(3)], io.BytesIO()
    frames[0].save(content, "PNG", save_all=True, append_images=frames[1:])
    client = TestClient(create_app(service, None), base_url="http://localhost")

    def sent(route, **parameters):
        return client.post(f"/api/{route}", content=content.getvalue(), params=parameters)

    best = sent("search").json()["neighbours"][0]
    why = sent(f"explain/{best['id']}").json()
    assert why["similarity"] == pytest.approx(best["similarity"], abs=1e-4)
    assert len(why["parts_a"]) == sent("display").json()["images"] == 3
    for number, frame in enumerate(frames):
        shown = Image.open(io.BytesIO(sent("view", number=number).content))
        assert np.abs(np.array(shown, float) - np.array(frame)).mean() < 8
