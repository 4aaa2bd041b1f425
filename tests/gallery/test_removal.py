"""Every byte of the run and the cache is searched for what was made of an image, before its removal and after."""

import json
import os
import shutil
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import ROOT, scene, write_dicom
from safetensors.numpy import load_file

import lookalike
from lookalike.api import upkeep as removing
from lookalike.data.split_file import read_split
from lookalike.errors import Message
from lookalike.gallery import maintenance, nearest
from lookalike.gallery.store import Gallery, case_id
from lookalike.io.pictures import read_picture
from lookalike.networks.saving import open_encoder
from lookalike.server.app import create_app
from lookalike.server.serving import open_service
from lookalike.storage.record_file import ERASED, RecordFile
from lookalike.storage.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def cache(finished_run, tmp_path, monkeypatch):
    """The shared cache, less what other tests made of other files, which may show the same pixels."""
    folder = shutil.copytree(os.environ["LOOKALIKE_CACHE"], tmp_path / "cache")
    own = {one.digest for one in read_split(finished_run / "split.csv").cases}
    for file in folder.glob("*.sqlite"):
        with closing(RecordFile(file)) as records:
            # Another test's removal leaves placeholders, which are no reason to drop the run's records.
            digests = {label.digest for label in records.labels() if label != ERASED}
        if digests - own:
            file.unlink()
    monkeypatch.setenv("LOOKALIKE_CACHE", str(folder))
    # A copied run must not remember the shared cache, which a removal would reach too.
    monkeypatch.setattr("lookalike.storage.run_folder.CACHE_RECORD", "caches-of-this-test.json")
    return folder


def gallery_of(run):
    return Gallery(run / "gallery", open_encoder(run, "cpu").identity)


def first_of(run, split):
    samples = read_split(run / "split.csv").cases
    group = next(one.group for one in samples if one.split == split)
    return [one for one in samples if one.group == group]


def traces(run, paths):
    """Kind → the byte strings that stand for these images."""
    encoder, gallery, paths = open_encoder(run, "cpu"), gallery_of(run), [str(path) for path in paths]
    cases = [case for case in gallery.cases() if case.path in paths]
    known = [*cases, *(one for one in read_split(run / "split.csv").cases if str(one.path) in paths)]
    pictures = [read_picture(Path(path), encoder.views) for path in paths]
    found = {
        "path": [Path(path).name.encode() for path in paths],
        "digest": [form for one in known for form in (one.digest.encode(), bytes.fromhex(one.digest))],
        "group": [one.group.encode() for one in known if one.group],
        "pixels": [picture.reduced.tobytes() for picture in pictures],
    }
    if cases:
        encoded, previews = gallery.contents([case.id for case in cases])
        found |= {"id": [case.id.encode() for case in cases], "preview": [one[-200:] for one in previews]}
        found |= {"vector": list(map(bytes, encoded.vectors)), "appearance": list(map(bytes, encoded.appearances))}
    kept = load_file(run / "gallery/validation.safetensors")["appearances"]
    own = encoder.encode_images([picture.reduced for picture in pictures]).appearances
    if rows := [bytes(row) for row in kept if np.isclose(row, own, atol=1e-4).all(axis=1).any()]:
        found["validation"] = rows
    return found


def holders(traces, *folders):
    """Kind → the files that hold it."""
    files = {file: file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file()}
    found = {
        kind: [file for file, content in files.items() if any(one in content for one in own)]
        for kind, own in traces.items()
    }
    return {kind: own for kind, own in found.items() if own}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_patients_of_every_split_go_whole_and_stay_gone(segmented_run, masks, table, cache, tmp_path, command):
    run = shutil.copytree(segmented_run, tmp_path / "run")
    patients = [first_of(run, split) for split in ("train", "val", "test")]
    paths = [one.path for patient in patients for one in patient]
    shutil.copytree(masks, tmp_path / "masks", ignore=shutil.ignore_patterns(f"{paths[-1].stem}*"))
    assert command("segment", "evaluate", run, "--masks", tmp_path / "masks").code == 0
    (tmp_path / "new").mkdir()
    paths.append(shutil.copy(paths[0], tmp_path / "new/a-copy.png"))
    model = lookalike.load(run)
    model.index(tmp_path / "new")
    model.cluster(table, 2, out=run / "clusters")
    shutil.copytree(segmented_run, run / "replaced")
    shutil.copytree(run / "segmenter", run / "segmenter.replaced")
    (run / "gallery/cases.lance/data/.tmpKilled").write_bytes(paths[0].name.encode())
    manifest = RunFolder(run).read_manifest()
    manifest.warnings.append(f"THE SPLIT LEAKS. 1 groups lie in more than one split: {patients[0][0].group}.")
    RunFolder(run).update_manifest(warnings=manifest.warnings, skipped={f"{patients[0][0].group}c.png": "missing"})
    wanted, count = traces(run, paths), len(model.search(paths[0], 1000))
    assert len(wanted) == 9
    assert holders(wanted, run, cache).keys() == wanted.keys()

    names = [item for patient in patients for item in ("--group", patient[0].group.upper())]
    before = contents(run)
    foreseen = command("remove", run, *names, "--dry-run", "--json").json()
    command("remove", run, *names, "--group", "nobody").refused("'nobody'", "Nothing was removed")
    command("remove", run, *names, "--case", paths[2].name).refused(str(paths[2]), "Nothing was removed")
    command("remove", run).refused("--group")
    assert contents(run) == before
    assert foreseen == {
        "removed": sorted(map(str, paths)),
        "copies": [str(paths[-1])],
        "deleted": [
            *("checkpoint.safetensors", "clusters", "figures", "inspection-findings.csv", "inspection.html"),
            *("model/predictor.safetensors", "predictions.csv", "replaced", "report.html"),
        ],
        "trained_on": 2,
        "validated_on": 2,
        "shared_as": [],
    }

    said = command("remove", run, *names).out
    assert "weights were trained on 2 of these images" in said
    assert f"lookalike evaluate {run}" in said
    assert holders(wanted, run, cache) == {}
    assert not any((run / name).exists() for name in foreseen["deleted"])
    assert all(path.exists() for path in paths)

    assert len(model.search(paths[0], 1000)) == count - 3
    service = open_service(run)
    assert len(service.browsing.overview.plane()[0]) == service.info(1).cases == count - 3
    assert command("run", "-o", run, "--resume").code == 0
    assert command("segment", "evaluate", run, "--masks", masks).code == 0
    command("segment", "compare", run, "--masks", masks, "--sources", "adsl").refused("withdrawn")
    assert "6 images withdrawn after" in (run / "report.html").read_text(encoding="utf-8")
    assert holders(wanted, run, cache) == {}


def test_pruning_erases_from_the_gallery_its_index_and_the_cache(own_run, cache, tmp_path, monkeypatch, command):
    monkeypatch.setattr(nearest, "FEWEST_CASES_FOR_AN_INDEX", 50)
    monkeypatch.setattr(nearest, "_TEST_QUERIES", 20)
    (folder := tmp_path / "new").mkdir()
    for number in range(3):
        scene(number).save(folder / f"scan-{number}.png")
    validated, listing = first_of(own_run, "val")[0].path, tmp_path / "list.csv"
    listing.write_text("\n".join(map(str, ["path", *sorted(folder.iterdir()), validated])))
    assert command("index", own_run, listing, "--include-held-out").code == command("inspect", listing).code == 0
    wanted, index_files = traces(own_run, [folder / "scan-2.png", validated]), list(own_run.rglob("_indices/*/*"))
    del wanted["group"]
    assert index_files
    assert holders(wanted, own_run / "gallery", cache).keys() == wanted.keys()
    mean = (own_run / "gallery/familiarity.safetensors").read_bytes()

    listing.write_text("\n".join(map(str, ["path", *sorted(folder.iterdir())[:2]])))
    assert "stay in the run's split" in command("index", own_run, listing, "--prune").err
    assert holders(wanted, own_run / "gallery", cache) == {}
    assert not any(file.exists() for file in index_files)
    assert (own_run / "gallery/familiarity.safetensors").read_bytes() != mean
    assert gallery_of(own_run).notes["index"]


def test_a_patients_own_id_and_a_lost_file_can_be_named(own_run, cache, tmp_path):
    for number, patient in enumerate(["MRN-1", "MRN-1", "MRN-2", "MRN-3"]):
        write_dicom(tmp_path / f"new/scan-{number}.dcm", np.array(scene(number).convert("L")), PatientID=patient)
    model, files = lookalike.load(own_run), sorted((tmp_path / "new").iterdir())
    model.index(tmp_path / "new", group="PatientID")
    wanted = traces(own_run, files[:3])
    assert holders(wanted, own_run).keys() == wanted.keys() - {"pixels"}
    files[2].unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOKALIKE_PATIENT_KEY", "another")
        with pytest.raises(lookalike.LookalikeError, match="another key"):
            model.remove(groups="MRN-1")
    removal = model.remove(groups="MRN-1", cases=files[2])
    assert (removal["removed"], removal["deleted"], removal["trained_on"]) == (list(map(str, files[:3])), [], 0)
    assert holders(wanted, own_run, cache) == {}
    assert model.search(files[3], 1)[0]["path"] == str(files[3])


def test_a_case_that_the_run_never_named_leaves_its_report_and_checkpoint(own_run, cache, tmp_path):
    (folder := tmp_path / "new").mkdir()
    for number, name in enumerate(["1", "images", "P7", "P70"]):
        scene(number).save(folder / f"{name}.png")
    run, model = RunFolder(own_run), lookalike.load(own_run)
    run.update_manifest(warnings=[Message("1 of 121 images could not be read.", ["P70_left.png"])])
    model.index(folder)
    assert model.remove(cases=[folder / f"{name}.png" for name in ("1", "images", "P7")])["deleted"] == []
    assert "report.html" in model.remove(cases=folder / "P70.png")["deleted"]


@pytest.mark.parametrize(
    ("module", "step"), [(maintenance, "purge"), (removing, "write_split"), (removing, "build_index")]
)
def test_a_killed_removal_is_finished_by_the_same_command(module, step, own_run, cache):
    def killed(*_):
        raise KeyboardInterrupt

    model, patient = lookalike.load(own_run), first_of(own_run, "train")
    wanted = traces(own_run, [one.path for one in patient])
    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(module, step, killed)
        model.remove(groups=patient[0].group)
    assert holders(wanted, own_run)
    assert model.search(patient[0].path)
    assert model.remove(groups=patient[0].group)["trained_on"] == 2
    assert holders(wanted, own_run, cache) == {}
    assert RunFolder(own_run).read_manifest().withdrawn == 2


def test_a_search_warns_once_of_an_unfinished_removal(own_run, cache, command):
    def killed(*_):
        raise KeyboardInterrupt

    patient, advice = first_of(own_run, "train"), f"lookalike remove {own_run}"
    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(removing.atomic, "remove", killed)  # The first step after the removal is recorded.
        lookalike.load(own_run).remove(groups=patient[0].group)

    search = command("search", own_run, *(case.path for case in patient))
    assert search.code == 0 and len(patient) > 1
    assert search.err.count("is unfinished") == 1 and advice in search.err
    finishing = command("remove", own_run)
    assert finishing.code == 0 and "is unfinished" not in finishing.err
    assert "is unfinished" not in command("search", own_run, patient[0].path).err


@pytest.mark.parametrize("most_held", [0, 1000])
def test_nothing_gives_an_image_once_its_removal_is_recorded(own_run, cache, command, monkeypatch, most_held):
    def killed(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(nearest, "FEWEST_CASES_FOR_AN_INDEX", most_held)
    model, going = lookalike.load(own_run), [first_of(own_run, split)[0] for split in ("train", "test")]
    path, count, one = going[0].path, len(gallery_of(own_run)), case_id(going[0].path)
    client = TestClient(create_app(open_service(own_run), None), base_url="http://localhost")
    routes = [f"/api/cases/{one}{route}" for route in ("", "/preview", "/image", "/search", "/display")]

    def listings():
        texts = [client.get(f"/api/{route}").text for route in ("cases?limit=100", "layout")]
        return [*texts, client.post("/api/search", content=path.read_bytes()).text]

    assert all(client.get(route).is_success for route in routes) and all(one in text for text in listings())
    assert model.search(path)[0]["path"] == str(path)
    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(removing.atomic, "remove", killed)  # The first step after the record.
        model.remove(cases=[sample.path for sample in going])

    assert {client.get(route).status_code for route in routes} == {404}
    assert not any(one in text for text in listings()) and client.get("/api/info").json()["cases"] == count - 1
    assert command("evaluate", own_run).code == 0
    told = json.dumps([list(model.search(path, 1000)), list(model.labels()), command("audit", own_run, "--json").out])
    told += (own_run / "predictions.csv").read_text()
    assert not any(sample.path.name in told.replace(f'"query": "{path}"', "") for sample in going)
    command("index", own_run, path.parent).refused("lookalike remove")
    assert command("remove", own_run, "--json").json()["removed"] == sorted(str(sample.path) for sample in going)
    assert len(gallery_of(own_run)) == count - 1


def test_what_the_first_release_stored_takes_removal(cache, tmp_path, command):
    stored = shutil.copytree(ROOT / "tests/stored/0.1", tmp_path / "stored")
    root, run = json.loads((stored / "expected.json").read_text())["root"], stored / "auto"
    cases = {case.group: case for case in gallery_of(run).cases()}
    for file in (run / "split.csv", run / "config.toml"):
        file.write_text(file.read_text().replace(root, str(stored)))
    patients = [first_of(run, split) for split in ("train", "val")]
    wanted = traces(run, [one.path for patient in patients for one in patient])
    encoded, previews = gallery_of(run).contents([cases[patients[0][0].group].id])
    wanted |= {"preview": [previews[0][-100:]], "vector": [bytes(encoded.vectors[0])]}
    assert holders(wanted, run).keys() == {"path", "digest", "group", "validation", "preview", "vector"}

    removal = command("remove", run, "--group", patients[0][0].group, "--group", patients[1][0].group, "--json").json()
    assert "mask-comparison" in removal["deleted"]
    assert command("evaluate", run).code == 0
    assert holders(wanted, run, cache) == {}
    assert len(lookalike.load(run).search(patients[0][0].path, 100)) == 22

    unfinished = stored / "interrupted"
    assert command("remove", unfinished, "--group", patients[0][0].group).code == 0
    assert holders({"group": [patients[0][0].group.encode()]}, unfinished) == {}


def test_a_run_that_has_lost_a_whole_split_or_everything_says_so(own_run, cache, pictures, command):
    model, samples = lookalike.load(own_run), read_split(own_run / "split.csv").cases
    model.remove(groups={one.group for one in samples if one.split == "test"})
    command("evaluate", own_run).refused("withdrawn")
    model.remove(groups={one.group for one in samples if one.split != "test"})
    command("evaluate", own_run).refused("withdrawn")
    command("relocate", own_run, pictures[0].parent).refused("withdrawn")
    assert model.search(pictures[0]) == []
    assert len(model.index(pictures[0].parent)["added"]) == 120
