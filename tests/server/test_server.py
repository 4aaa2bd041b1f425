"""The HTTP API, called within this process."""

import io
import re
import shutil

import numpy as np
import pytest
import uvicorn
from fastapi.testclient import TestClient
from PIL import Image

import lookalike
from lookalike.server.app import create_app
from lookalike.server.serving import open_service


def client_of(run, token=None, hide_names=False):
    return TestClient(create_app(open_service(run, hide_names), token), base_url="http://localhost:8000")


@pytest.fixture(scope="module")
def client(finished_run):
    return client_of(finished_run)


@pytest.mark.parametrize("focus", [{}, {"weights": [1, 3]}, {"box": [0.1, 0.2, 0.6, 0.9], "weights": [2, 0]}])
def test_an_explanation_adds_up_to_the_similarity_that_was_shown(focus, client, finished_run, pictures):
    image = pictures[9].read_bytes()
    found = client.post("/api/search", content=image, params=focus | {"k": 4}).json()
    expected = lookalike.load(finished_run).search(pictures[9], 4, **focus)
    assert [one["name"] for one in found["neighbours"]] == [row["path"].rpartition("/")[2] for row in expected]
    assert found["votes"][0]["label"] == expected[0]["vote"]
    last = found["neighbours"][-1]
    why = client.post(f"/api/explain/{last['id']}", content=image, params=focus).json()
    assert (np.sum(why["map_a"]), np.sum(why["map_b"])) == pytest.approx([last["similarity"]] * 2, abs=1e-4)
    assert not why["from_preview"]


def test_a_moved_run_still_shows_and_explains_its_cases_and_sees_new_ones(own_run, pictures, tmp_path):
    (tmp_path / "new").mkdir()
    Image.open(pictures[0]).rotate(180).save(tmp_path / "new/turned.png")
    image, moved = (tmp_path / "new/turned.png").read_bytes(), own_run.rename(tmp_path / "moved")
    client = client_of(moved)
    lookalike.load(moved).index(tmp_path / "new")
    shutil.rmtree(tmp_path / "new")
    best = client.post("/api/search", content=image).json()["neighbours"][0]
    assert best["name"] == "turned.png"
    for kind in ("preview", "image"):
        shown = Image.open(io.BytesIO(client.get(f"/api/cases/{best['id']}/{kind}").content))
        assert (
            np.abs(np.asarray(shown, float) - np.asarray(Image.open(io.BytesIO(image)).resize(shown.size))).mean() < 6
        )
    why = client.post(f"/api/explain/{best['id']}", content=image).json()
    assert why["from_preview"]
    assert why["similarity"] == pytest.approx(1, abs=0.02)


def test_images_are_served_by_id_only(client, pictures):
    for name in (pictures[0].name, str(pictures[0]), "' OR '1'='1"):
        assert client.get(f"/api/cases/{name}/image").status_code == 404
    assert client.get("/%2e%2e/app.py").status_code == 404


def test_another_host_or_origin_is_refused(client):
    assert client.get("/api/info", headers={"host": "[::1]:8000"}).status_code == 200
    for host in ("elsewhere.example", "localhost.elsewhere.example", "a@localhost", "["):
        assert client.get("/api/info", headers={"host": host}).status_code == 400
    assert client.get("/api/info", headers={"origin": "http://elsewhere.example"}).status_code == 403


def test_a_chosen_token_opens_the_server_under_any_name(finished_run):
    client = client_of(finished_run, token="s3cret; x")
    for route in ("/", "/api/info", "/openapi.json", "/?token=wrong"):
        assert client.get(route).status_code == 401
    assert (
        client.get("/api/info", headers={"authorization": "Bearer s3cret; x", "host": "lab.example"}).status_code == 200
    )
    assert "token" not in str(client.get("/", params={"token": "s3cret; x"}).url)
    assert client.get("/api/info").status_code == 200


@pytest.mark.parametrize("chosen", [None, "s3cret"])
def test_the_command_always_asks_for_a_token_and_prints_only_a_generated_one(
    finished_run, command, monkeypatch, chosen
):
    apps = []
    monkeypatch.setattr(uvicorn.Server, "run", lambda server, _: apps.append(server.config.app))
    monkeypatch.setenv("LOOKALIKE_TOKEN", chosen or "")
    said = [command("serve", finished_run, "--port", 0).err for _ in range(2)]
    first, second = (re.search(r"http://127.0.0.1:\d+/\?token=(\w+)", text)[1] for text in said)
    assert (first, "s3cret" in said[0]) == ("YOUR_TOKEN", False) if chosen else first != second and len(first) >= 32
    client, bearer = TestClient(apps[0], base_url="http://localhost"), {"authorization": f"Bearer {chosen or first}"}
    described = client.get("/openapi.json", headers=bearer).json()["paths"]
    for route, methods in (described | dict.fromkeys(["/", "/main.js", "/openapi.json"], ("get",))).items():
        assert {client.request(method, route).status_code for method in methods} == {401}
    assert client.get("/api/info", headers=bearer | {"host": "lab.example"}).status_code == (200 if chosen else 400)


def test_a_cookie_is_not_the_token_and_opens_one_server_only(finished_run):
    service = open_service(finished_run)
    one, other = (TestClient(create_app(service, "s3cret"), base_url=f"http://localhost:{port}") for port in (81, 82))
    for client in (one, other):
        client.get("/?token=s3cret")
    ((name, value),), ((other_name, _),) = one.cookies.items(), other.cookies.items()
    assert name != other_name and "s3cret" not in value and one.get("/api/info").is_success
    other.cookies = {name: value, other_name: value}
    assert other.get("/api/info").status_code == 401


def test_bad_uploads_get_a_clear_answer_and_none_is_kept(client, finished_run, pictures):
    files = sorted(finished_run.rglob("*"))
    assert "not a JPEG" in client.post("/api/search", content=b"text").json()["detail"]
    assert client.post("/api/search", files={"image": b"x"}).status_code == 415
    assert client.post("/api/search", content=pictures[0].read_bytes(), params={"k": 0}).status_code == 422
    assert client.post("/api/search", content=pictures[0].read_bytes()).status_code == 200
    assert sorted(finished_run.rglob("*")) == files


def test_hidden_names_are_in_no_answer(finished_run, pictures, client):
    def answers(client):
        found = client.post("/api/search", content=pictures[0].read_bytes())
        case = found.json()["neighbours"][0]["id"]
        return found.text + "".join(client.get(f"/api/{route}").text for route in ("info", "map", f"cases/{case}"))

    hiding = client_of(finished_run, hide_names=True)
    assert "case0" in answers(client)
    assert "case0" not in answers(hiding)
    assert (
        hiding.post("/api/search", content=pictures[0].read_bytes(), params={"where": "group=case000"}).status_code
        == 400
    )


def test_every_route_is_described(client):
    operations = [one for methods in client.get("/openapi.json").json()["paths"].values() for one in methods.values()]
    assert len(operations) == 39
    assert all(operation["description"] for operation in operations)


def test_masks_are_served_if_the_run_has_a_segmenter(client, segmented_run, pictures):
    image, with_masks = pictures[0].read_bytes(), client_of(segmented_run)
    assert [one.get("/api/info").json()["has_masks"] for one in (client, with_masks)] == [False, True]
    assert "segment train" in client.post("/api/mask", content=image).json()["detail"]
    mask = np.asarray(Image.open(io.BytesIO(with_masks.post("/api/mask", content=image).content)))
    assert (mask == 255 * lookalike.load(segmented_run).segment.mask(pictures[0])).all()
    plain, outlined = (with_masks.post("/api/view", content=image, params={"mask": on}).content for on in (False, True))
    assert plain != outlined
