"""The command line, Python and the server give the same results, since they call the same functions."""

import pandas
import pytest
from fastapi.testclient import TestClient

import lookalike
from lookalike.gallery.search import Searcher
from lookalike.server.app import create_app
from lookalike.server.serving import open_service


@pytest.fixture(scope="module")
def served(finished_run):
    return TestClient(create_app(open_service(finished_run), None), base_url="http://127.0.0.1")


def test_searches_predictions_and_explanations_agree(served, finished_run, pictures, command):
    model, query = lookalike.load(finished_run), pictures[0]
    rows = model.search(query, k=3)
    assert command("search", finished_run, query, "-k", 3, "--json").json() == rows
    neighbours = served.post("/api/search?k=3", content=query.read_bytes()).json()["neighbours"]
    assert [one["similarity"] for one in neighbours] == pytest.approx([row["similarity"] for row in rows], abs=1e-5)

    assert command("predict", finished_run, query, "--json").json() == lookalike.predict(model, query)
    probabilities = served.post("/api/predict", content=query.read_bytes()).json()["probabilities"]
    assert list(probabilities.values()) == pytest.approx(model.predict(query).probabilities[0], abs=1e-5)

    why = served.post(f"/api/explain/{neighbours[1]['id']}", content=query.read_bytes()).json()
    assert why["subspaces"] == pytest.approx(model.explain(query, rows[1]["path"]).subspaces, abs=1e-5)


def test_the_reason_for_a_missing_vote_is_shown(served, finished_run, pictures, command, monkeypatch):
    caveat = "Frames 4 to 8 show another class."
    monkeypatch.setattr(Searcher, "_caveat", lambda *_: caveat)
    found = served.post("/api/search", content=pictures[0].read_bytes()).json()
    assert (found["votes"], found["notes"]) == ([], [caveat])
    assert f"{pictures[0].name}: {caveat}" in command("search", finished_run, pictures[0]).err


def test_the_segmenter_takes_a_data_frame_and_the_data_options(segmented_run, pictures, masks, tmp_path):
    segment = lookalike.load(segmented_run).segment
    frame = pandas.DataFrame({"scan": [picture.name for picture in pictures[:2]]})
    rows = segment.predict(frame, tmp_path / "masks", images=pictures[0].parent, image_column="scan")
    assert [row["path"] for row in rows] == list(map(str, pictures[:2]))
    assert len(list((tmp_path / "masks").rglob("*.png"))) == 2
    with pytest.raises(lookalike.LookalikeError, match="diagnose"):
        segment.compare(masks, tmp_path / "comparison", data=frame, images=pictures[0].parent, label="diagnose")
