"""A shared copy: nothing in it names a file or a patient, and it works with the originals gone."""

import errno
import io
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import lancedb
import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import ROOT, scene
from PIL import Image
from scipy.stats import spearmanr
from test_privacy import SECRET, tagged
from volumes import body, write_series

import lookalike
from lookalike.data.class_names import ClassNames
from lookalike.data.patients import pseudonym
from lookalike.errors import LookalikeError
from lookalike.gallery.naming import naming_labels
from lookalike.gallery.store import Gallery, GalleryCase
from lookalike.prediction.predictor import Predictor
from lookalike.server.app import create_app
from lookalike.server.serving import open_service
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.shared_cases import forget_shared
from lookalike.storage.spreadsheet import read_csv, write_csv
from lookalike.storage.versions import read_json


def gallery_of(run):
    return Gallery(run / "gallery", read_json(run / "gallery/gallery.json", "gallery")["model"])


def client_of(run, **flags):
    return TestClient(create_app(open_service(run, **flags), None), base_url="http://localhost")


def files_by_number(run):
    return {row["case"]: row["path"] for row in read_csv(run / "shared-cases.csv")}


@pytest.fixture(scope="module")
def owner(segmented_run, tmp_path_factory):
    """A run with a name wherever one can be, its two copies, and no file of the cases that were indexed last."""
    folder = tmp_path_factory.mktemp(SECRET)
    run, data = shutil.copytree(segmented_run, folder / "run"), folder / "data"
    model, rows = lookalike.load(run), []
    for number in range(8):
        tagged(scene(number % 7), data / f"{SECRET}-{number}.jpg")
        names = {"patient_id": f"{SECRET}{number // 2}", "remark": f"sister of {SECRET}-{number}"}
        others = {"lesion_id": f"L{number}", "age": 40 + number, "ward": f"{SECRET} wing"}
        rows.append({"path": f"{SECRET}-{number}.jpg", "label": "plain"} | names | others)
    write_csv(data / "cases.csv", rows)
    model.index(data / "cases.csv", group="patient_id", keep_columns="patient_id,remark,lesion_id,age,ward")
    write_series(data / f"ct/{SECRET}", body(), [f"{SECRET}{number}" for number in range(6)], PatientID=SECRET)
    model.index(data / "ct", case="series")

    gallery = gallery_of(run)
    first = gallery.cases()[0]
    encoded, (preview,) = gallery.contents([first.id])
    Image.open(io.BytesIO(preview)).save(commented := io.BytesIO(), "JPEG", comment=SECRET)
    gallery.put([first], encoded, [commented.getvalue()])
    with client_of(run, edit=True) as client:
        for label in (SECRET, "corrected"):
            assert client.post("/api/labels", json={"ids": [first.id], "label": label}).is_success
    ClassNames([("plain", "Plain skin"), (SECRET, "A label of no case")]).write(run / "model")
    (run / "model/notes.json").write_text(f'"{SECRET}"')

    result = model.share(folder / "copy", keep_columns=["Age"])
    model.share(folder / "blind", previews=False)
    shutil.rmtree(data)
    return SimpleNamespace(
        run=run, copy=folder / "copy", blind=folder / "blind", result=result, cases=gallery.cases(), edited=first
    )


def names_in(run, names):
    """Search each file's name and bytes, and also each version of the table as it is read, since Lance compresses."""
    files = [path for path in run.rglob("*") if path.is_file()]
    contents = [part for file in files for part in (os.fsencode(file.relative_to(run)), file.read_bytes())]
    table = lancedb.connect(run / "gallery").open_table("cases")
    for version in table.list_versions():
        table.checkout(version["version"])
        cells = [
            cell for row in table.to_arrow().drop_columns(["vector", "appearance"]).to_pylist() for cell in row.values()
        ]
        contents.append(b"\n".join(cell if isinstance(cell, bytes) else str(cell).encode() for cell in cells))
    whole = b"\n".join(contents)
    return {name for name in names if name in whole}


def test_no_byte_of_a_copy_names_anything(owner, tmp_path_factory):
    split = read_csv(owner.run / "split.csv")
    texts = {SECRET, tmp_path_factory.getbasetemp().name, str(ROOT), "cases.csv", ".png", ".dcm"}
    texts |= {text for case in owner.cases for text in (Path(case.path).stem, case.group, case.id, case.digest)}
    texts |= {text for row in split for text in (Path(row["path"]).stem, row["group"], row["digest"])}
    names = {text.encode() for text in texts - {""}} | {bytes.fromhex(row["digest"]) for row in split}
    assert len(names_in(owner.run, names)) > len(texts), "The search must find the names where they are."
    assert names_in(owner.copy, names) == names_in(owner.blind, names) == set()


def test_a_copy_has_the_whole_model_and_no_other_record(owner):
    assert {path.name for path in owner.copy.iterdir()} - {"caches.json", ".lock"} == {
        *("lookalike-run.json", "config.toml", "split.csv", "model", "segmenter", "gallery")
    }
    for part in ("model", "segmenter"):
        ours, theirs = ({path.name for path in (run / part).iterdir()} for run in (owner.run, owner.copy))
        assert theirs == ours - {"notes.json"}
    assert ClassNames.read(owner.copy / "model")("plain") == "Plain skin"
    assert not list(owner.run.rglob("*.partial*"))
    assert not any(gallery_of(owner.blind).contents([case.id for case in gallery_of(owner.blind).cases()])[1])


def test_the_order_says_nothing(owner):
    key, paths = files_by_number(owner.run), [case.path for case in owner.cases]
    numbers = [case.path for case in gallery_of(owner.copy).cases()]
    assert numbers == sorted(numbers)
    for order in (paths, sorted(paths)):  # By chance, the correlation has a standard deviation of 0.1.
        assert abs(spearmanr(range(len(numbers)), [order.index(key[number]) for number in numbers])[0]) < 0.6
    identity = gallery_of(owner.run).notes["model"]
    predictors = [Predictor.read(RunFolder(run).predictor, identity) for run in (owner.run, owner.copy)]
    for of_images in (lambda predictor: predictor.scores, lambda predictor: predictor.held_out.probabilities):
        ours, theirs = (of_images(predictor).tolist() for predictor in predictors)
        assert sorted(ours) == sorted(theirs) and ours != theirs


def test_the_owner_maps_each_number_back(owner):
    key, copies = files_by_number(owner.run), gallery_of(owner.copy).cases()
    originals = {case.path: case for case in owner.cases}
    assert sorted(key[case.path] for case in copies) == sorted(originals)
    assert [case.path for case in gallery_of(owner.blind).cases()] == [case.path for case in copies]
    for field in ("group", "digest"):
        pairs = {(getattr(case, field), getattr(originals[key[case.path]], field)) for case in copies}
        assert len(pairs) == len({new for new, _ in pairs}) == len({old for _, old in pairs}) < len(copies)
    for case in copies:
        original = originals[key[case.path]]
        assert case.columns == {"age": original.columns["age"]}
        assert case.label == ("corrected" if original == owner.edited else original.label)
    assert owner.result["labels"] == ["corrected", *lookalike.load(owner.run).classes]


@pytest.mark.parametrize("name", ["copy", "blind"])
def test_a_copy_searches_and_predicts_as_its_run_does(name, owner, pictures):
    key, models = files_by_number(owner.run), [lookalike.load(run) for run in (owner.run, getattr(owner, name))]
    ours, theirs = (model.search(pictures[1:4], 200, one_per_group=True) for model in models)
    assert [row["similarity"] for row in theirs] == pytest.approx([row["similarity"] for row in ours], abs=1e-6)
    assert [key[row["path"]] for row in theirs[:5]] == [row["path"] for row in ours[:5]]
    assert [(row["label"], row["unfamiliar"]) for row in theirs] == [(row["label"], row["unfamiliar"]) for row in ours]
    series = next(row for row in theirs if "parts" in row)
    assert {part["path"] for part in series["parts"]} == {series["path"]}
    ours, theirs = (model.predict(pictures[:20], level=0.6) for model in models)
    np.testing.assert_array_equal(theirs.probabilities, ours.probabilities)
    assert (theirs.differential, theirs.notes) == (ours.differential, ours.notes)
    np.testing.assert_array_equal(*(model.segment.mask(pictures[0]) for model in models))
    assert {row["path"] for row in models[1].labels()} == set(key)


def test_the_command_explains_a_case_by_its_number(owner, pictures, command, tmp_path):
    match = command("search", owner.copy, pictures[1], "--where", "label=striped", "--json").json()[0]
    why = command("explain", owner.copy, pictures[1], match["path"], "--json")
    assert why.json()["similarity"] == pytest.approx(match["similarity"], abs=0.1) and "preview" in why.err
    command("explain", owner.blind, pictures[1], match["path"]).refused("without its preview")
    command("explain", owner.copy, pictures[1], "case-1").refused("no case of that number")


@pytest.mark.parametrize("name", ["copy", "blind"])
def test_the_server_shows_and_explains_every_kind_of_case(name, owner, pictures):
    query, has_previews = pictures[1].read_bytes(), name == "copy"
    with client_of(getattr(owner, name)) as client:
        found = client.post("/api/search?k=200", content=query).json()["neighbours"]
        for case in (found[3], next(case for case in found if case["has_many_images"])):
            for route in ("preview", "image", "display", "search"):
                assert client.get(f"/api/cases/{case['id']}/{route}").is_success, route
            why = client.post(f"/api/explain/{case['id']}", content=query).json()
            assert why["similarity"] == pytest.approx(case["similarity"], abs=1e-4)
            assert np.sum(why["map_a"]) + why["whole_a"] == pytest.approx(case["similarity"], abs=1e-3)
            assert np.any(why["map_b"]) == has_previews
        by_region = client.get(f"/api/cases/{found[3]['id']}/search", params={"box": [0, 0, 0.5, 0.5]})
        assert by_region.is_success if has_previews else "without its preview" in by_region.json()["detail"]


@pytest.mark.parametrize("column", ["patient_id", "remark", "lesion_id"])
def test_a_column_of_names_is_refused(column, owner, command, tmp_path):
    command("share", owner.run, "-o", tmp_path / "copy", "--keep-columns", f"age,{column}").refused(column, "no names")
    assert not list(tmp_path.iterdir())


def test_labels_that_name_patients_are_refused(own_run, tmp_path):
    gallery = gallery_of(own_run)
    cases = [replace(case, label=case.group.upper()) for case in gallery.cases()]
    gallery.put(cases, *gallery.contents([case.id for case in cases]))
    with pytest.raises(LookalikeError, match="labels seem to be ids"):
        lookalike.load(own_run).share(tmp_path / "copy")


def test_classes_that_name_patients_are_refused_though_the_gallery_has_other_labels(own_run, command, tmp_path):
    write_csv(own_run / "split.csv", [row | {"group": row["label"]} for row in read_csv(own_run / "split.csv")])
    gallery = gallery_of(own_run)
    cases = [replace(case, label="benign") for case in gallery.cases()]
    gallery.put(cases, *gallery.contents([case.id for case in cases]))
    command("share", own_run, "-o", tmp_path / "copy").refused("labels seem to be ids", "plain")


@pytest.mark.parametrize(
    ("labels", "groups", "expected"),
    [
        (["mel", "nv", "P0042"], ["P0040", "P0041", "P0042"], {"P0042"}),
        (["patient_7", "mel"], [""] * 2, {"patient_7"}),
        (ids := [f"AB{number:03}" for number in range(13)], [""] * 13, set(ids)),
        (names := ["Smith", "Jones", "Wu", "Rossi", "Khan"], list("abcde"), set(names)),
        (["0", "1", "2"] * 4, list(map(str, range(1, 13))), set()),
        (["C439", "C440", "D225", "grade 3", "T1a"] * 2, list("abcdefghij"), set()),
        ([f"class{number:03}" for number in range(20)], [""] * 20, set()),
        (["1.5", "2.25", "30.5", "4.5", "5.5"], ["305", *"bcde"], set()),
    ],
)
@pytest.mark.parametrize("stored", [str, pseudonym])
def test_which_labels_count_as_ids(labels, groups, expected, stored):
    pairs = enumerate(zip(labels, groups, strict=True))
    cases = [GalleryCase(f"/image-{number}.png", label, group and stored(group)) for number, (label, group) in pairs]
    assert naming_labels(set(labels), cases) == expected


def test_only_an_unchanged_copy_is_replaced(own_run, finished_run, command, tmp_path):
    out = tmp_path / "for.colleague"
    command("share", own_run, "-o", out, "--keep-columns", "age").refused("no column age")
    command("share", own_run, "-o", own_run / "copy").refused("apart from the run")
    command("share", own_run, "-o", tmp_path, "--overwrite").refused("apart from the run")
    command("share", own_run, "-o", shutil.copytree(finished_run, tmp_path / "b"), "--overwrite").refused(
        "not a shared"
    )
    assert "burnt into" in command("share", own_run, "-o", out).err
    command("share", own_run, "-o", out).refused("--overwrite")
    again = command("share", own_run, "-o", out, "--overwrite", "--no-previews", "--json")
    assert not again.json()["previews"] and "burnt" not in again.err
    RunFolder(out).label_edits.touch()
    command("share", own_run, "-o", out, "--overwrite").refused("label-edits.jsonl")


def test_a_patient_is_withdrawn_from_the_key_and_from_the_copy(own_run, command, tmp_path, monkeypatch):
    def to_another_disk(source, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", to_another_disk)
        lookalike.load(own_run).share(tmp_path / "copy")
    before, group = files_by_number(own_run), gallery_of(own_run).cases()[0].group
    printed = command("remove", own_run, "--group", group).out
    gone = {number for number, path in files_by_number(own_run).items() if not path}
    assert len(gone) == 2 and group not in (own_run / "shared-cases.csv").read_text()
    flags = printed.partition("lookalike remove COPY ")[2].splitlines()[0].split()
    assert command("remove", tmp_path / "copy", *flags).code == 0
    assert {case.path for case in gallery_of(tmp_path / "copy").cases()} == before.keys() - gone

    lookalike.load(own_run).share(tmp_path / "later")
    assert {case.path for case in gallery_of(tmp_path / "later").cases()} == before.keys() - gone


def test_a_withdrawal_reaches_cases_that_only_copies_hold(own_run, command, tmp_path, monkeypatch):
    def index(names):
        write_csv(tmp_path / "a.csv", [{"path": f"{name}.png", "patient_id": name[:-1]} for name in names])
        model.index(tmp_path / "a.csv", group="patient_id", prune=True)

    model, names = lookalike.load(own_run), ["P101a", "P101b", "P102a", "P103a"]
    for number, name in enumerate(names):
        scene(number).save(tmp_path / f"{name}.png")
    index(names[1:])
    model.share(tmp_path / "older")
    index(names)
    model.share(tmp_path / "newer")
    index(names[3:])
    numbers = {Path(path).stem: number for number, path in files_by_number(own_run).items()}
    assert model.remove(cases=tmp_path / "P102a.png")["shared_as"] == [numbers["P102a"]]

    def killed_after_forgetting(*arguments):
        forget_shared(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("lookalike.api.upkeep.forget_shared", killed_after_forgetting)
        model.remove(groups="P101")
    withdrawn = model.remove()["shared_as"]
    assert withdrawn == sorted([numbers["P101a"], numbers["P101b"]])
    assert pseudonym("P101") not in (own_run / "shared-cases.csv").read_text()
    assert lookalike.load(tmp_path / "older").remove(cases=withdrawn)["removed"] == [numbers["P101b"]]
    command("remove", tmp_path / "older", "--case", withdrawn[0]).refused("no case")


def test_a_colleague_adds_images_and_a_misread_case_has_no_preview(own_run, command, tmp_path):
    gallery = gallery_of(own_run)
    old = replace(first := gallery.cases()[0], path="/gone/label.dcm", reader=0)
    gallery.put([old], *gallery.contents([first.id]))
    gallery.write_notes(has_stale_cases=True)
    assert "no preview of 1 case" in command("share", own_run, "-o", tmp_path / "copy").err
    copy = gallery_of(tmp_path / "copy")
    previews = dict(zip(copy.select(["path"])["path"].to_pylist(), copy.select(["preview"])["preview"], strict=True))
    assert [files_by_number(own_run)[key.decode()] for key in previews if not previews[key].as_py()] == [old.path]

    tagged(scene(1), tmp_path / "mine/a.png")
    assert len(command("index", tmp_path / "copy", tmp_path / "mine", "--prune", "--json").json()["added"]) == 1
    assert len(copy) == len(gallery) + 1


def test_the_owner_is_told_the_names_of_sequences(studies_run, command, tmp_path):
    run = shutil.copytree(studies_run, tmp_path / "run")
    assert "name nobody: t1, t2." in command("share", run, "-o", tmp_path / "copy").err
