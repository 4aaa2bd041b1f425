"""Videos as cases and as frames, through training, the gallery and the server."""

import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from fastapi.testclient import TestClient
from helpers import read, scene, touch
from videos import write_video

import lookalike
from lookalike.gallery.store import case_id
from lookalike.server.app import create_app
from lookalike.server.serving import open_service

SIZE = 56, 42


def write_scenes(path, seed):
    """A lossless video with a new scene every second."""
    return write_video(path, [scene(100 * seed + n, SIZE) for n in range(4)], rate=1, codec="png")


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos") / "all"
    for seed, name in enumerate("abc"):
        write_scenes(folder / f"{name}.mov", seed)
    return folder


def test_unlabelled_videos_are_searched_by_frame(videos, finished_run, tmp_path, command):
    videos, out = shutil.copytree(videos, tmp_path / "videos"), tmp_path / "gallery"
    assert command("index", finished_run / "model", videos, "-o", out).code == 0
    model = lookalike.load(out)
    rows = model.search(scene(102, SIZE), 20)
    assert len(rows) == 12 and rows[0]["similarity"] == pytest.approx(1, abs=1e-3)
    assert (rows[0]["video"], rows[0]["seconds"]) == (str(videos / "b.mov"), 2)
    assert len({row["group"] for row in rows}) == len({(row["group"], row["video"]) for row in rows}) == 3
    outcome = command("search", out, videos / "b.mov/frame_2500ms", "--one-per-group", "-o", tmp_path / "a.svg")
    assert "b.mov at 2 s" in outcome.out and "frame at 2 s" in (tmp_path / "a.svg").read_text()
    assert model.index(videos)["unchanged"] == 12
    assert model.index(videos.rename(tmp_path / "moved"))["added"] == []
    assert len(model.remove(cases=tmp_path / "moved/b.mov")["removed"]) == 4
    assert command("embed", out, tmp_path / "moved", "-o", tmp_path / "a.npz").code == 0
    assert len(np.load(tmp_path / "a.npz")["embeddings"]) == 3


def test_a_labelled_video_is_a_case_and_the_model_keeps_the_rate(quick, tmp_path, no_plots):
    for seed in range(24):
        write_scenes(tmp_path / f"data/{'xy'[seed % 2]}/{seed}.mov", seed)
    model = lookalike.run(tmp_path / "data", tmp_path / "run", frames_per_second=0.5, **quick | {"steps": 2})
    split = pandas.read_csv(model.path / "split.csv")
    assert len(split) == 24
    video = split.path[split.split == "train"].iloc[0]
    assert model.predict(video, per_image=True).seconds.tolist() == [0, 2]
    row = next(row for row in model.search(f"{video}/frame_2000ms", 24) if row["path"] == video)
    assert (row["video"], row["seconds"]) == (video, 2) and [part["seconds"] for part in row["parts"]] == [2, 0]

    client, upload = (
        TestClient(create_app(open_service(model.path), None), "http://127.0.0.1"),
        Path(video).read_bytes(),
    )
    best = client.post("/api/search", content=upload).json()["neighbours"][0]
    assert best["id"] == case_id(video) and best["similarity"] == pytest.approx(1, abs=1e-2)
    assert best["best_image_title"] == f"frame at {best['seconds']:g} s"
    assert client.post("/api/display", content=upload).json()["titles"] == ["frame at 0 s", "frame at 2 s"]
    refusal = client.post("/api/search", content=upload[: len(upload) // 2])
    assert refusal.status_code in (400, 422) and "truncated" in refusal.json()["detail"]


def test_the_frames_of_a_video_are_one_group_that_black_frames_do_not_widen(tmp_path):
    for seed in range(4):
        still = [np.array(scene(seed)) // 2 + shift for shift in range(3)]
        write_video(tmp_path / f"{'xy'[seed % 2]}/{seed // 2}.mov", [0 * still[0], *still], rate=1, codec="png")
    assert len(read(tmp_path)) == 4
    dataset = read(tmp_path, case="none")
    assert len(dataset) == 16 and {case.label for case in dataset.cases} == {"x", "y"}
    groups = {(case.path.parent, case.group) for case in dataset.cases}
    assert len(groups) == len({video for video, _ in groups}) and all(group for _, group in groups)
    assert lookalike.inspect(tmp_path, case="none")["duplicates"] == []


def test_a_table_names_videos_or_frames(videos, tmp_path):
    (table := tmp_path / "t.csv").write_text("video,label\na,x\nb,y\n")
    assert [case.path.name for case in read(table, images=str(videos)).cases] == ["a.mov", "b.mov"]
    table.write_text("path,label\na.mov/frame_0ms,x\na.mov/frame_2000ms,y\nb.mov/frame_0ms,y\n")
    first, second, third = (case.group for case in read(table, images=str(videos)).cases)
    assert first == second != third


def test_a_video_among_the_documentation_is_not_data(tmp_path):
    touch(tmp_path, "x/1.png", "x/2.png", "y/3.png", "demo.mp4")
    assert len(read(tmp_path)) == 3
