"""A volume, a multi-frame file or the files of a series as the query."""

import io
import zipfile

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect
from visiting import results
from volumes import as_nifti, body, write_series

import lookalike
from lookalike.inference.encoder import Encoder


@pytest.fixture(scope="module")
def address(serve, studies_run):
    return serve(studies_run, max_upload_mb=1)


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["nifti", "series"])
def test_an_upload_finds_what_its_files_find_and_is_embedded_once(address, studies_run, kind, tmp_path, monkeypatch):
    if kind == "nifti":
        as_nifti(body(slices=16)).to_filename(query := tmp_path / "a.nii.gz")
        content = query.read_bytes()
    else:
        files = write_series(query := tmp_path, body(slices=16))
        content = zipped({f"a/{file.name}": file.read_bytes() for file in files} | {"a/.DS_Store": b"", "a/": b""})
    client, expected = httpx.Client(base_url=address, timeout=60), lookalike.load(studies_run).search(query)[0]
    best = client.post("api/search", content=content).json()["neighbours"][0]
    assert best["similarity"] == pytest.approx(expected["similarity"], abs=1e-4)
    assert best["best_image_title"] == expected["parts"][0]["title"]
    evidence = lookalike.load(studies_run).evidence(query, classes="b")
    monkeypatch.delattr(Encoder, "encode_case")
    mapped = client.post("api/evidence", content=content, params={"name": "b"}).json()
    assert mapped["image"] == evidence.image["number"] and np.allclose(mapped["map"], evidence.maps[0], atol=1e-4)
    why = client.post(f"api/explain/{best['id']}", content=content).json()
    assert why["similarity"] == pytest.approx(best["similarity"], abs=1e-3) and why["query_image"] < 16
    display = client.post("api/display", content=content).json()
    assert display["images"] == len(why["parts_a"]) == 20 and display["tones"]
    assert display["titles"][15:17] == ["image 16", "coronal section 1"]
    for parameters in ({}, {"number": 19}):
        assert client.post("api/view", content=content, params=parameters).content[:2] == b"\xff\xd8"


def test_a_bad_archive_is_refused(address):
    client = httpx.Client(base_url=address, timeout=60)
    assert client.post("api/search", content=zipped({"a.dcm": bytes(2_000_000)})).status_code == 413
    for content, words in ((zipped({"a": b"abc"})[:-9], "damaged"), (zipped({".a": b""}), "at least one image")):
        response = client.post("api/search", content=content)
        assert response.status_code == 400 and words in response.json()["detail"]


def test_the_page_takes_the_files_of_a_study_and_names_slices_as_the_terminal_does(
    visit, address, studies_run, command
):
    study = sorted((studies_run.parent / "studies").glob("*/*"))[0]
    expect((page := visit(address)).locator("#file")).to_be_enabled()
    page.set_input_files("#file", sorted(study.iterdir()))
    expect(page.locator("#query-title")).to_have_text("2 files")
    results(page)
    best = lookalike.load(studies_run).search(study)[0]
    title = best["parts"][0]["title"]
    assert title in " ".join(command("search", studies_run, study, "-k", 1).out.split())
    expect(card := page.locator("#neighbours .open").first).to_contain_text(f"{best['similarity']:.3f} · {title}")
    card.click()
    sequence, _, number = title.split()
    expect(place := page.locator("#side-b .place")).to_have_text(f"{sequence.capitalize()} axial slice {number} of 18")
    page.locator("#side-b .steps select").select_option(label="T2 sagittal, as the model sees it")
    expect(place).to_have_text("T2 sagittal section 2 of 2")
