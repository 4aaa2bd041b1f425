"""Every command on cases of many images, and on slides."""

import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas
import pytest
import tifffile
from helpers import client_at, read, scene, serving, weights
from PIL import Image
from volumes import as_nifti, body, write_series

import lookalike
from lookalike.api.opening import ensure_graph
from lookalike.config.recipes import METHODS
from lookalike.data.cases import CaseKind, open_case
from lookalike.data.joining import as_case_input
from lookalike.data.views import Views, ViewSettings
from lookalike.errors import LookalikeError
from lookalike.storage.cache import Cache


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    """60 folders of three to five images. In every second one, a single image shows a red spot."""
    root, rng, rows = tmp_path_factory.mktemp("stacks"), np.random.default_rng(0), []
    for case in range(60):
        (root / f"s{case}").mkdir()
        count = 3 + case % 3
        spotted = rng.integers(count) if case % 2 else None
        for number in range(count):
            image, (left, top) = (
                scene(10 * case + number, (56, 42)).convert("L").convert("RGB"),
                rng.integers(20, size=2),
            )
            if number == spotted:
                image.paste((250, 0, 0), (left, top, left + 20, top + 20))
            image.save(root / (path := f"s{case}/{number}.png"))
            rows.append(
                {
                    "path": path,
                    "stack": f"s{case}",
                    "label": ["clear", "spot"][case % 2],
                    "group": case // 2,
                    "shows": number == spotted,
                }
            )
    pandas.DataFrame(rows).to_csv(root / "stacks.csv", index=False)
    return root / "stacks.csv"


@pytest.fixture(scope="module")
def model(stacks, quick, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "cases"
    return lookalike.run(stacks, out, case="stack", settings={"fall_back": False}, **quick | {"steps": 60})


@pytest.fixture(scope="module")
def spots(stacks):
    return [stacks.parent / path for path in pandas.read_csv(stacks).query("shows").path]


def test_metrics_and_answers_count_cases(model, stacks, command):
    split = pandas.read_csv(model.path / "split.csv")
    assert len(split) == 60 and model.metrics["queries"] == (split.split == "test").sum()
    assert model.metrics["auroc"] > 0.9
    rows = command("predict", model.path, stacks, "--json").json()
    assert [row["case"] for row in rows] == [f"s{case}" for case in range(60)]
    assert len(command("predict", model.path, stacks.parent, "--json").json()) == 60


def test_cases_are_duplicates_only_if_more_than_one_image_is_alike(tmp_path):
    seeds = {"a": [0, 1, 2], "copy": [0, 1, 2], "same middle": [3, 1, 4], "other": [5, 6, 7]}
    for name, own in seeds.items():
        (tmp_path / name).mkdir()
        for number, seed in enumerate(own):
            scene(seed).save(tmp_path / name / f"{number}.{'jpg' if name == 'copy' else 'png'}")
    assert lookalike.inspect(tmp_path, case="folder")["duplicates"] == [[str(tmp_path / "a"), str(tmp_path / "copy")]]


def test_a_folder_a_list_and_the_gallery_agree(model, stacks):
    folder = (
        stacks.parent / pandas.read_csv(model.path / "split.csv").query("split == 'train'").path.iloc[0].split("/")[-2]
    )
    files = sorted(folder.iterdir())
    vectors = model.embed([folder, files[::-1], [np.array(Image.open(file)) for file in files]])
    np.testing.assert_allclose(vectors, vectors[[0, 0, 0]], atol=1e-5)
    best = model.search(folder, 1)[0]
    assert best["similarity"] == pytest.approx(1, abs=1e-4) and best["path"] == str(files[0])
    assert sum(part["share"] for part in best["parts"]) == pytest.approx(1, abs=2e-3)
    by_image = next(row for row in model.search(files[1], 60) if row["path"] == str(files[0]))
    assert by_image["parts"][0]["path"] == str(files[1]) and by_image["parts"][0]["similarity"] == pytest.approx(
        1, abs=2e-3
    )


def test_one_image_of_a_case_leaves_out_that_cases_group(model):
    first = Path(pandas.read_csv(model.path / "split.csv").query("split == 'train'").path.iloc[0])
    group = str(int(first.parent.name[1:]) // 2)
    for excludes in (False, True):
        rows = model.search(first.with_name("2.png"), 60, exclude_own_group=excludes)
        assert (group in {row["group"] for row in rows}) != excludes


def test_a_folder_of_many_cases_is_never_one(model, stacks, tmp_path):
    for name in ("s0", "s1"):
        shutil.copytree(stacks.parent / name, tmp_path / name)
    assert [row["query"] for row in model.search(tmp_path, 1)] == [str(tmp_path / "s0"), str(tmp_path / "s1")]
    with pytest.raises(LookalikeError, match="holds 2 cases"):
        model.predict(tmp_path)


def test_a_case_is_the_same_by_its_column_and_by_its_folder(model, stacks):
    changes = model.index(stacks.parent, dry_run=True, include_held_out=True)
    assert len(changes["added"]) == (pandas.read_csv(model.path / "split.csv").split != "train").sum()
    for name in ("s1", "s1/2.png"):
        assert model.remove(cases=stacks.parent / name, dry_run=True)["removed"] == [str(stacks.parent / "s1/0.png")]


def test_an_explanation_adds_up_and_names_the_image_with_the_spot(model, spots, tmp_path, command):
    found = [model.explain(spot.parent, spots[0].parent, appearance=0) for spot in spots[1:]]
    assert np.mean([why.parts_a.argmax() == int(spot.stem) for why, spot in zip(found, spots[1:], strict=True)]) > 0.85
    why = model.explain(spots[1].parent, spots[2])
    assert why.similarity == pytest.approx(np.prod(model.embed([spots[1].parent, spots[2]]), axis=0).sum(), abs=1e-5)
    for total in (why.subspaces, why.parts_a, why.parts_b, why.map_a, why.map_b):
        assert total.sum() == pytest.approx(why.similarity, abs=1e-4)
    np.testing.assert_allclose(why.map_a.sum(axis=(1, 2, 3)), why.parts_a, atol=1e-5)
    printed = command(
        "explain", model.path, spots[0].parent, spots[1].parent, "-o", tmp_path / "w.png", "--json"
    ).json()
    assert printed["images_a"][1]["path"] == str(spots[0].parent / "1.png")


def test_a_cases_evidence_is_mapped_on_the_image_with_the_spot(model, spots, tmp_path):
    found = [(model.evidence(spot.parent, classes="spot"), spot) for spot in spots[:10]]
    assert np.mean([evidence.image["path"] == str(spot) for evidence, spot in found]) >= 0.8
    evidence, spot = next(pair for pair in found if not pair[0].unfamiliar and pair[0].image["path"] == str(pair[1]))
    assert evidence.probabilities[0] == pytest.approx(model.predict(spot.parent).probabilities[0, 1], abs=1e-4)
    number = (int(spot.stem) + 1) % 3
    other = model.evidence(spot.parent, classes="spot", number=number, out=tmp_path / "why.png")
    assert other.image["number"] == number and other.log_odds == pytest.approx(evidence.log_odds)
    assert other.maps.sum() < evidence.maps.sum()


def test_dicom_and_nifti_embed_alike(model, tmp_path):
    write_series(tmp_path / "dicom", body())
    nibabel.save(as_nifti(body(), "IRA"), tmp_path / "a.nii.gz")
    np.testing.assert_allclose(*model.embed([tmp_path / "dicom", tmp_path / "a.nii.gz"]), atol=1e-6)


def test_the_gallery_follows_a_changed_a_moved_and_a_withdrawn_case(stacks, quick, tmp_path, command, undrawn_plots):
    data, cache = shutil.copytree(stacks.parent, tmp_path / "data"), tmp_path / "cache"
    own = lookalike.run(data / stacks.name, tmp_path / "run", case="folder", cache_dir=cache, **quick | {"steps": 2})
    assert own.index(data / stacks.name)["updated"] == []
    scene(999).save(data / "s1/2.png")
    assert own.index(data / stacks.name)["updated"] == [str(data / "s1")]
    moved = data.rename(tmp_path / "moved")
    assert command("relocate", own.path, moved).code == 0
    assert own.search(moved / "s1/2.png", 1, appearance=1)[0]["parts"][0]["path"].startswith(str(moved))
    assert {row["label"] for row in lookalike.audit(own, cache_dir=cache)} == {"clear", "spot"}
    assert len(own.cluster(moved / stacks.name, 2, out=tmp_path / "clusters")) == 60
    lookalike.train(moved / stacks.name, tmp_path / "by slice", cache_dir=cache, **quick | {"steps": 2})
    row = np.array(Image.open(moved / "s4/0.png"))[20].tobytes()
    assert any(row in entry.path.read_bytes() for entry in Cache(cache).entries())
    assert len(own.remove(groups=[2], cache_dir=cache)["removed"]) == 2
    assert not any(row in entry.path.read_bytes() for entry in Cache(cache).entries())


@pytest.mark.parametrize("method", [*METHODS, "untrained"])
def test_every_method_trains_on_cases_and_repeats(stacks, quick, method, tmp_path):
    first = lookalike.train(stacks, tmp_path / "a", case="stack", method=method, **quick | {"steps": 4}).path
    second = weights(lookalike.train(out=tmp_path / "b", config=first / "config.toml").path)
    assert all(tensor.equal(second[name]) for name, tensor in weights(first).items())


def test_the_server_shows_and_explains_the_image_that_matches(model, spots, tmp_path, new_graphs):
    ensure_graph(model.path)  # Otherwise the server would import PyTorch to trace it.
    write_series(tmp_path, body())
    with serving([sys.executable, "-m", "lookalike", "serve", model.path, "--port", "0"]) as address:
        client, query = client_at(address), spots[0].read_bytes()
        best = client.post("api/search", content=query).json()["neighbours"][0]
        why = client.post(f"api/explain/{best['id']}", content=query).json()
        assert why["similarity"] == pytest.approx(best["similarity"], abs=1e-4) and why["image"] == best["best_image"]
        assert client.get(f"api/cases/{best['id']}/image", params={"number": why["image"]}).content[:2] == b"\xff\xd8"
        assert client.get(f"api/cases/{best['id']}/image", params={"number": 9}).status_code == 400
        found = client.post("api/search", content=(tmp_path / "2.dcm").read_bytes()).json()["neighbours"]
    assert found[0]["similarity"] == pytest.approx(model.search(tmp_path / "2.dcm")[0]["similarity"], abs=1e-4)


@pytest.mark.parametrize("codes", ["LPS", "SRA"])
def test_a_volumes_mask_has_its_geometry(segmented_run, pictures, codes, tmp_path):
    slices = np.stack([np.array(Image.open(path).convert("L")) for path in pictures[:4]])
    nibabel.save(source := as_nifti(slices, codes), tmp_path / "a.nii.gz")
    write_series(tmp_path / "data/dicom", slices.astype(np.int16), WindowCenter=128, WindowWidth=200)
    segment = lookalike.load(segmented_run).segment
    mask = nibabel.load(segment.predict(tmp_path / "a.nii.gz", tmp_path / "out")[0]["mask"])
    np.testing.assert_allclose(mask.affine, source.affine)
    inside, values = mask.get_fdata() > 0, source.get_fdata()
    assert values[inside].mean() < values[~inside].mean() - 30
    of_series = nibabel.load(segment.predict(tmp_path / "data", tmp_path / "series", case="series")[0]["mask"])
    of_files = np.stack([Image.open(row["mask"]) for row in segment.predict(tmp_path / "data", tmp_path / "files")])
    assert 0 < of_files.mean() < 255
    np.testing.assert_array_equal(255 * of_series.get_fdata().T, of_files)


def write_slide(path, seed, microns=0.5, colour=(200, 110, 170)):
    """Tissue fills 64 × 64 µm, from (32, 32). The file also has a label, which is all green."""
    tissue = np.array(scene(seed, (128, 128))) / 2 + np.array(colour) - 64
    whole = np.full((256, 320, 3), 245, np.uint8)
    whole[64:192, 64:192] = tissue.clip(0, 255)
    scan = Image.fromarray(whole).resize([round(side * 0.5 / (microns or 0.5)) for side in (320, 256)])
    said = f"Aperio Image Library\n|MPP = {microns}" if microns else "Aperio Image Library\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as file:
        for level in (scan, scan.reduce(4)):
            file.write(np.array(level), tile=(64, 64), description=said, metadata=None, compression="zlib")
        green = np.full((40, 40, 3), (0, 255, 0), np.uint8)
        file.write(
            green, subfiletype=1, description="Aperio Image Library\nlabel 40x40", metadata=None, compression="lzw"
        )
    return path


def test_tiles_are_searchable_at_one_scale(quick, tmp_path, capfd, command, undrawn_plots):
    for seed in range(5):
        write_slide(tmp_path / f"slides/{seed}.svs", seed, None if seed == 4 else 0.5)
    write_slide(tmp_path / "slides/fine.svs", 0, 0.25)
    before = sorted(tmp_path.rglob("*"))
    own = lookalike.run(tmp_path / "slides", tmp_path / "run", tile_size=32, **quick)
    assert "states no resolution" in capfd.readouterr().err and sorted(tmp_path.glob("slides/*")) == before[1:]
    rows = own.search(np.array(lookalike.read_image(tmp_path / "slides/0.svs/tile_96_64_32_32")), 200)
    assert len(rows) == 6 * 16
    assert {(row["slide"], *row["box"]) for row in rows[:2]} == {
        (str(tmp_path / "slides/0.svs"), 96, 64, 128, 96),
        (str(tmp_path / "slides/fine.svs"), 192, 128, 256, 192),
    }
    assert own.index(tmp_path / "slides")["unchanged"] == 96
    pandas.DataFrame({"path": [row["path"] for row in rows], "label": "a"}).to_csv(tmp_path / "tiles.csv")
    assert lookalike.inspect(tmp_path / "tiles.csv")["images"] == 96
    assert command("relocate", own.path, (tmp_path / "slides").rename(tmp_path / "moved")).code == 0
    assert len(own.remove(cases=tmp_path / "moved/1.svs")["removed"]) == 16


@pytest.mark.parametrize(("level", "lost"), [(0, 1), (1, 0)])
def test_a_damaged_tile_is_listed_and_costs_no_other(tmp_path, level, lost):
    with tifffile.TiffFile(path := write_slide(tmp_path / "a.svs", 0)) as file:
        offset = file.pages[level].dataoffsets[6 * lost]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(40))
    contents = open_case(as_case_input(path, CaseKind(tile_size=64)))
    images = zip(contents.parts, contents.reduced(Views(ViewSettings(image_size=64))), strict=True)
    tissue = [f"tile_{left}_{top}_64_64" for top in (64, 128) for left in (64, 128)]
    assert [part.name for part, image in images if image] == tissue[lost:]
    assert list(contents.skipped) == [str(path / name) for name in tissue[:lost]]


def test_a_labelled_slide_is_a_case(quick, tmp_path, undrawn_plots):
    for seed in range(24):
        write_slide(
            tmp_path / f"slides/{'ab'[seed % 2]}/{seed}.svs", seed, colour=[(200, 110, 170), (120, 90, 190)][seed % 2]
        )
    own = lookalike.run(tmp_path / "slides", tmp_path / "run", tile_size=32, **quick)
    assert len(pandas.read_csv(own.path / "split.csv")) == 24
    why = own.explain(tmp_path / "slides/a/0.svs", tmp_path / "slides/a/2.svs", out=tmp_path / "why.png")
    assert len(why.parts_a) == 16 and why.images_a[0]["box"] == (64, 64, 96, 96)
    assert own.search(tmp_path / "slides/b/1.svs", 1)[0]["parts"][0]["box"]


def test_a_refined_match_of_cases_adds_up_and_their_labels_stay_whole(model, stacks, tmp_path):
    folders = [stacks.parent / f"s{case}" for case in range(3)]
    refined = {"more_like": folders[1], "concepts": {"spot": (folders[1:], 0.5)}, "appearance": 0.5}
    row = model.search(folders[0], 1, **refined)[0]
    why = model.explain(folders[0], Path(row["path"]).parent, **refined)
    sums = why.parts_a.sum() + sum(why.refinements.values()), why.map_a.sum() + why.whole_a, why.parts_b.sum()
    assert sums == pytest.approx([row["similarity"]] * 3, abs=1e-3)
    model.labels(out=tmp_path / "labels.csv")
    ours, theirs = read(tmp_path / "labels.csv", case="case"), read(stacks, case="stack")
    assert {(one.input, one.label) for one in ours.cases} == {(one.input, one.label) for one in theirs.cases}
