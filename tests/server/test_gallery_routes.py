"""The routes that browse, search by a stored case, look closely and label, called within this process."""

import io
import json
import shutil

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import lookalike
from lookalike.data.cases import as_case_files
from lookalike.errors import LookalikeError
from lookalike.explain import explain_match
from lookalike.gallery import overview
from lookalike.gallery.store import case_id
from lookalike.metrics.embedding import placed_among
from lookalike.server.app import create_app
from lookalike.server.serving import open_service


def client_of(run, **flags):
    client = TestClient(create_app(service := open_service(run, **flags), None), base_url="http://localhost")
    client.service = service
    return client


@pytest.fixture(scope="module")
def client(clinic):
    return client_of(clinic)


@pytest.fixture(scope="module")
def of_scans(scans):
    return client_of(scans)


@pytest.mark.parametrize("condition", ["age=>50", "age=<50", "sex=!male", "sex=male and age>5", "sex!=male,age<9"])
def test_a_filter_that_would_be_misread_is_refused_in_python_too(condition, clinic, pictures):
    with pytest.raises(LookalikeError, match=r"(as in|and then) age"):
        lookalike.load(clinic).search(pictures[0], where=condition)


def test_a_cell_may_hold_a_sign_and_numbers_have_a_range(client):
    assert client.get("/api/cases", params={"where": "sex===1+1"}).json()["total"] == 1
    info = client.get("/api/info").json()
    assert info["ranges"] == {"age": [5, 100]} and info["filters"]["age"][:3] == ["5.0", "10.0", "15.0"]


def test_the_map_and_the_clusters_hold_every_case_beyond_the_landmarks(clinic, monkeypatch):
    monkeypatch.setattr(overview, "MOST_LAYOUT_POINTS", 40)
    client = client_of(clinic)
    layout = client.get("/api/layout?clusters=4").json()
    landmarks, landmark_places = client.service.browsing.overview.landmarks()
    places = dict(zip(layout["ids"], zip(layout["x"], layout["y"], strict=True), strict=True))
    assert len(landmarks) < len(places) == 127
    for landmark, place in zip(landmarks["id"].to_pylist(), landmark_places.tolist(), strict=True):
        assert places[landmark] == pytest.approx(place, abs=1e-4)
    shelves = client.get("/api/cases?clusters=4&limit=200").json()["shelves"]
    on_shelf = {one["id"]: number for number, shelf in enumerate(shelves) for one in shelf["cases"]}
    assert on_shelf == dict(zip(layout["ids"], layout["shelf"], strict=True))
    none = client.get("/api/layout?clusters=4&where=sex=neither").json()
    assert (none["total"], none["x"]) == (0, [])


def test_a_case_is_placed_by_its_nearest_landmarks_and_never_between_islands():
    places, between = np.array([[0, 0], [0.02, 0], [1, 1]]), np.array([[0.6, 0.6, 0.53], [0, 0, 1]])
    np.testing.assert_allclose(placed_among(between, np.eye(3), places), [[0.01, 0], [1, 1]], atol=1e-3)


def test_the_scale_is_that_of_plain_loops(finished_run):
    rows = (client := client_of(finished_run)).service.lookup.searcher.gallery.select(["group", "vector"]).to_pylist()
    others = [[np.dot(a["vector"], b["vector"]) for b in rows if a["group"] != b["group"]] for a in rows]
    expected = {"random": np.median(np.concatenate(others)), "nearest": np.median(list(map(max, others)))}
    assert len(rows) < 100 and client.get("/api/scale").json() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("query", ["series/ct0", "whole/d.svs", "tiles/a.svs/tile_0_0_32_32"])
def test_each_image_of_a_case_is_explained_as_from_all_its_files(query, of_scans, scans):
    ours, theirs = scans.parent / query, scans.parent / "series/ct2"
    route, searcher = f"/api/cases/{case_id(ours)}/explain/{case_id(theirs)}", of_scans.service.lookup.searcher
    pair = (as_case_files(searcher.case(case_id(one)).input) for one in (ours, theirs))
    expected = explain_match(searcher.encoder, *pair, [0.7, 0.3]).explanation
    for number in (0, 4):
        why = of_scans.get(route, params={"number": number, "appearance": 0.3}).json()
        np.testing.assert_allclose(why["map_b"], expected.map_b[number], atol=1e-4)
        np.testing.assert_allclose(why["parts_b"], expected.parts_b, atol=1e-3)
    concept = json.dumps({"name": "dense", "examples": [case_id(scans.parent / "series/ct1")], "strength": -0.4})
    steered = {"concept": concept, "more_like": case_id(scans.parent / "whole/c.svs")}
    found = of_scans.get(f"/api/cases/{case_id(ours)}/search", params=steered | {"k": 40}).json()["neighbours"]
    shown, why = (
        next(one["similarity"] for one in found if one["name"] == "ct2"),
        of_scans.get(route, params=steered).json(),
    )
    sums = [np.sum(why[f"map_{side}"]) + why[f"whole_{side}"] for side in "ab"] + [sum(why["parts_b"])]
    assert sums == pytest.approx([shown] * 3, abs=1e-3)


def test_a_window_and_a_part_of_a_slide_have_the_files_own_pixels(of_scans, scans):
    def shown(path, route, **asked):
        answer = of_scans.get(f"/api/cases/{case_id(scans.parent / path)}/{route}", params=asked)
        return (
            np.asarray(Image.open(io.BytesIO(answer.content)), float) if answer.is_success else answer.json()["detail"]
        )

    file = scans.parent / "series/ct0/2.dcm"
    expected = lookalike.read_image(file, window=(-200, 900)).mean()
    assert shown("series/ct0", "image", number=2, window=[-200, 900]).mean() == pytest.approx(expected, abs=1)
    assert "lung" in of_scans.post("/api/display", content=file.read_bytes()).json()["tones"]["presets"]
    assert of_scans.post("/api/view?window=0&window=0", content=file.read_bytes()).status_code == 422
    tile = lookalike.read_image(scans.parent / "whole/c.svs/tile_64_32_32_32")
    assert np.abs(shown("whole/c.svs", "slide", box=[64, 32, 96, 64]) - tile).mean() < 5
    assert "within the slide" in shown("whole/c.svs", "slide", box=[0, 0, 10**9, 5])
    assert "not part of a whole-slide image" in shown("series/ct0", "slide", box=[0, 0, 5, 5])


def test_writing_needs_the_flag_and_the_own_origin(client, clinic, pictures, tmp_path, command):
    edit, run = {"ids": [case_id(pictures[0])], "label": "odd"}, shutil.copytree(clinic, tmp_path / "run")
    for answer in (
        client.post("/api/labels", json=edit),
        client.delete("/api/labels/1"),
        client.get("/api/labels/table"),
    ):
        assert answer.status_code == 403 and "--edit" in answer.text
    editing = client_of(run, edit=True)
    for origin in ("http://elsewhere.example", "http://localhost:81", "null"):
        assert editing.post("/api/labels", json=edit, headers={"origin": origin}).status_code == 403
        assert editing.delete("/api/labels/1", headers={"origin": origin}).status_code == 403
    assert editing.post("/api/labels", content=json.dumps(edit)).status_code == 415
    assert editing.post("/api/labels", json={"ids": 3}).status_code == 422
    assert editing.post("/api/labels", json=edit | {"ids": ["none"]}).status_code == 404
    assert editing.get("/api/labels").json()["history"] == []
    number = editing.post("/api/labels", json=edit, headers={"origin": "http://localhost"}).json()["number"]
    assert client_of(run).get("/api/cases?where=label=odd").json()["total"] == 1
    assert editing.delete(f"/api/labels/{number}").is_success
    assert editing.get("/api/cases?where=label=odd").json()["total"] == 0
    assert editing.put(f"/api/labels/{number}", headers={"origin": "null"}).status_code == 403
    assert editing.post("/api/labels", json=edit | {"label": "later"}).is_success
    assert "A later edit" in editing.put(f"/api/labels/{number}").text
    refused = editing.post("/api/labels", json=edit | {"if_labelled": "refuse"})
    assert refused.status_code == 409 and refused.json()["labels"] == {"later": 1}
    command("serve", pictures[0].parent, "--edit").refused("lookalike run DATA -o RUN")


def test_hidden_names_hold_for_browsing_slides_and_labels(scans, tmp_path):
    hiding = client_of(shutil.copytree(scans, tmp_path / "run"), hide_names=True, edit=True)
    cases = hiding.get("/api/cases?limit=200").json()["shelves"][0]["cases"]
    tile = next(one["id"] for one in cases if one["tile"])
    for ids in ([one["id"] for one in cases], hiding.get("/api/layout").json()["ids"]):
        assert ids == sorted(ids), "The order of the stored ids would tell which file is which."
    routes = ["cases?limit=200", "layout", "labels/next", *(f"cases/{tile}/{end}" for end in ("search", "display"))]
    number = hiding.post("/api/labels", json={"ids": [tile], "label": "odd"}).json()["number"]
    routes += ["labels/edits", f"labels/edits/{number}", "cases?edited=true"]
    answers = [hiding.get(f"/api/{route}") for route in routes]
    answers.append(hiding.get(f"/api/cases/{tile}/search", headers={"accept": "text/csv"}))
    assert all(answer.is_success for answer in answers)
    stored = [case_id(scans.parent / name) for name in ("tiles/a.svs", "tiles/b.svs", "series/ct0")]
    assert not any(name in answer.text for answer in answers for name in (".svs", "ct0", *stored))
    for route in ("cases?name=ct", "cases?by=group", "layout?where=group=a", "condition?text=group=a", "labels/table"):
        assert "Names are hidden" in hiding.get(f"/api/{route}").text
