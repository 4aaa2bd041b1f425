import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from PIL import Image

import lookalike
from lookalike.data.split_file import read_split
from lookalike.gallery import nearest
from lookalike.gallery.store import Gallery, GalleryCase
from lookalike.inference.description import Subspaces
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Encoder
from lookalike.prediction.familiarity import Familiarity
from lookalike.storage.spreadsheet import read_csv

ODD = 'it\'s "x" OR 1=1 --'


@pytest.fixture
def new_images(pictures, tmp_path):
    (tmp_path / "new").mkdir()
    for number, picture in enumerate(pictures[:12]):
        Image.open(picture).rotate(180).save(tmp_path / "new" / f"{number}.png")
    return tmp_path / "new"


def training(run):
    return [sample for sample in read_split(run / "split.csv").cases if sample.split == "train"]


def everything(run, query):
    return lookalike.load(run).search(query, 1000)


def test_search_is_exact_over_the_training_split(finished_run, pictures, command):
    model, cases = lookalike.load(finished_run), training(finished_run)
    similarities = model.embed(case.path for case in cases) @ model.embed([cases[3].path])[0]
    rows = command("search", finished_run, cases[3].path, "-k", 7, "--json").json()
    assert [row["path"] for row in rows] == [str(cases[i].path) for i in np.argsort(-similarities)[:7]]
    assert [row["similarity"] for row in rows] == pytest.approx(np.sort(similarities)[::-1][:7], abs=1e-5)
    winner, votes = Counter(row["label"] for row in rows).most_common(1)[0]
    assert {(row["vote"], row["vote_share"], row["unfamiliar"]) for row in rows} == {(winner, votes / 7, False)}
    assert len(everything(finished_run, pictures[0])) == len(cases)
    assert winner in command("search", finished_run, cases[3].path, "-k", 7).out


def test_groups_weights_and_boxes(finished_run):
    model, case = lookalike.load(finished_run), training(finished_run)[0]
    ranked = model.search(case.path, 1000)
    others = [row["path"] for row in ranked if row["group"] != case.group]
    assert [row["path"] for row in model.search(case.path, 5, exclude_group=case.group)] == others[:5]
    firsts = list({row["group"]: None for row in ranked})
    assert [row["group"] for row in model.search(case.path, 30, one_per_group=True)] == firsts[:30]

    for row in model.search(case.path, 3, weights=[0, 5], exclude_group=case.group):
        assert row["similarity"] == pytest.approx(2 * model.explain(case.path, row["path"]).subspaces[1], abs=1e-4)
    scores = [
        [row["similarity"] for row in model.search(case.path, box=box)]
        for box in ([0, 0, 96, 72], [0, 0, 48, 36], [0, 0, 0.5, 0.5])
    ]
    assert scores[0] == pytest.approx([row["similarity"] for row in ranked[:10]], abs=1e-5)
    assert scores[1] == pytest.approx(scores[2], abs=1e-6)
    assert scores[1][0] < 0.9999


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-k", 0], "1 or more"),
        (["--weights", "1"], "2 numbers"),
        (["--weights", "nan,1"], "2 numbers"),
        (["--box", "5,5,2,9"], "left, top"),
        (["--box", "500,500,600,600"], "outside"),
        (["--where", "site=back"], "label, group"),
        (["--where", "label>old"], "needs a number"),
    ],
)
def test_a_wrong_search_is_refused(flags, words, finished_run, pictures, command):
    command("search", finished_run, pictures[0], *flags).refused(words)


def test_index_embeds_only_what_is_new_or_changed_and_prunes_on_request(
    own_run, new_images, pictures, monkeypatch, command
):
    embedded, encode = [], Encoder.encode_images
    monkeypatch.setattr(Encoder, "encode_images", lambda self, batch: embedded.extend(batch) or encode(self, batch))

    def changes(*flags):
        embedded.clear()
        found = command("index", own_run, new_images, "--json", "--include-held-out", *flags).json()
        return len(found["added"]), len(found["updated"]), len(found["removed"]), found["unchanged"], len(embedded)

    assert changes("--dry-run") == (12, 0, 0, 0, 0)
    assert changes() == (12, 0, 0, 0, 12)
    (new_images / "0.png").touch()
    shutil.copy(pictures[70], new_images / "1.png")
    (new_images / "2.png").unlink()
    assert changes() == (0, 1, 0, 10, 1)
    assert f"Would remove {new_images / '2.png'}" in command("index", own_run, new_images, "--prune", "--dry-run").out
    assert changes("--prune") == (0, 0, 1, 11, 0)
    rows = {row["path"]: row for row in everything(own_run, pictures[70])}
    assert len(rows) == len(training(own_run)) + 11
    assert (rows[str(new_images / "1.png")]["similarity"], rows[str(new_images / "1.png")]["label"]) == (
        pytest.approx(1, abs=1e-5),
        None,
    )
    assert len(lookalike.load(own_run).search(new_images, 2)) == 22


def test_indexing_without_labels_keeps_those_that_are_known(own_run, table, pictures):
    lookalike.load(own_run).index(table.parent, include_held_out=True)
    labels = {row["path"]: row["label"] for row in everything(own_run, pictures[0])}
    assert len(labels) == 120
    assert {path: label for path, label in labels.items() if label} == {
        str(case.path): case.label for case in training(own_run)
    }


def test_only_kept_columns_are_stored_and_filters_stay_text(own_run, new_images, pictures):
    quoted = '"' + ODD.replace('"', '""') + '"'
    lines = [f"{n}.png,{40 + 5 * n if n else ''},{quoted if n < 3 else 'Back'},Secret Person" for n in range(12)]
    (new_images / "cases.csv").write_text("\n".join(["path,Age,a.b `c`,patient", *lines]))
    model = lookalike.load(own_run)
    model.index(new_images / "cases.csv", keep_columns=["age,a.b `c`"], include_held_out=True)

    def found(*where):
        return sorted(int(row["path"].rpartition("/")[2][:-4]) for row in model.search(pictures[0], 100, where=where))

    assert found(f"a.b `c`={ODD}") == [0, 1, 2]
    assert found("age>=90") == found("AGE = 90.0", "age=95") == [10, 11]
    assert found("a.b `c`=back", "age<70", "age!=60") == [3, 5]
    assert found("label=' OR '1'='1") == []
    assert not any(b"Secret" in file.read_bytes() for file in own_run.rglob("*") if file.is_file())


@pytest.mark.usefixtures("no_plots")
def test_run_keeps_columns_and_can_hide_names(table, quick_flags, tmp_path, command):
    rows = [f"{table.parent / row['path']},{row['label']},{row['group']},{row['group']},arm" for row in read_csv(table)]
    (tmp_path / "cases.csv").write_text(
        "\n".join(["path,label,group,record,site", *rows, "jane_doe.png,plain,x,x,arm"])
    )
    outcome = command(
        "run",
        tmp_path / "cases.csv",
        "-o",
        tmp_path / "run",
        *quick_flags,
        "--keep-columns",
        "site,record",
        "--hide-names",
    )
    assert "jane_doe" in outcome.err
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "1 of 121 images could not be read" in page
    assert "jane_doe" not in page
    from lookalike.server.serving import open_service

    assert list(open_service(tmp_path / "run").info(0).filters) == ["label", "site"]


def test_a_gallery_refuses_another_model(own_run, table, quick, pictures, tmp_path, command):
    lookalike.train(table, tmp_path / "other", seed=1, subspaces=2, **quick)
    command("search", tmp_path / "other", pictures[0]).refused("no gallery", "lookalike index")
    shutil.copytree(own_run / "gallery", tmp_path / "other/gallery")
    command("search", tmp_path / "other", pictures[0]).refused("another model")
    command("index", tmp_path / "other", table).refused("another model")


def test_killed_and_concurrent_indexing_lose_and_duplicate_nothing(own_run, new_images, pictures):
    script = f"""
import sys, lookalike
from lookalike.gallery.store import Gallery
from lookalike.gallery import updating
updating.CASES_IN_A_TRANSACTION = 4
put = Gallery.put
Gallery.put = lambda *arguments: put(*arguments) or print("stored", flush=True) or sys.stdin.read()
lookalike.load({str(own_run)!r}).index({str(new_images)!r}, include_held_out=True)
"""
    before, models = len(training(own_run)), [lookalike.load(own_run) for _ in range(2)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ThreadPoolExecutor() as pool, subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as first:
        assert first.stdout.readline() == "stored\n"
        both = [pool.submit(model.index, new_images, include_held_out=True) for model in models]
        assert not wait(both, timeout=0.5).done
        assert len(everything(own_run, pictures[0])) == before + 4
        first.kill()
    assert sorted(len(one.result()["added"]) for one in both) == [0, 8]
    paths = [row["path"] for row in everything(own_run, pictures[0])]
    assert len(paths) == len(set(paths)) == before + 12


def test_an_image_unlike_the_gallery_is_flagged(finished_run, tmp_path, command):
    Image.fromarray(np.random.default_rng(0).integers(90, size=(6, 6, 3), dtype=np.uint8)).resize((96, 72)).save(
        tmp_path / "odd.png"
    )
    outcome = command("search", finished_run, tmp_path / "odd.png", "--json")
    assert {row["unfamiliar"] for row in outcome.json()} == {True}
    assert "unlike the gallery's images" in outcome.err


def test_one_in_twenty_ordinary_images_is_flagged():
    rng = np.random.default_rng(0)
    fitted, ordinary, new = np.split(rng.normal(size=(9000, 30)) @ rng.normal(size=(30, 30)), [40, 3000])
    assert Familiarity.fit(fitted, ordinary).is_unfamiliar(new).mean() == pytest.approx(0.05, abs=0.012)


def test_a_large_gallery_gets_an_index_whose_recall_is_true_at_any_appearance(tmp_path, monkeypatch):
    monkeypatch.setattr(nearest, "FEWEST_CASES_FOR_AN_INDEX", 3000)
    monkeypatch.setattr(nearest, "_TEST_QUERIES", 20)
    rng, subspaces = np.random.default_rng(0), Subspaces([16, 8], [0.75, 0.25], has_appearance=True)
    diagnoses = rng.normal(size=(30, 16))[rng.integers(30, size=4020)] + 0.2 * rng.normal(size=(4020, 16))
    parts = zip((diagnoses, rng.normal(size=(4020, 8))), subspaces.weights, strict=True)
    vectors = np.hstack([share**0.5 * own / np.linalg.norm(own, axis=1)[:, None] for own, share in parts])
    vectors = vectors.astype(np.float32)
    stored = Encoded(vectors[:4000], vectors[:4000, :2].copy())
    gallery = Gallery.open_or_create(tmp_path, "model", stored)
    gallery.put([GalleryCase(str(n)) for n in range(4000)], stored, [b""] * 4000)
    nearest.update_index(gallery, subspaces)
    assert nearest.probes_for(gallery, subspaces.weights[-1]) < nearest.probes_for(gallery, 1)
    for share in (subspaces.weights[-1], 0, 0.6, 1):
        hits, probes = 0, nearest.probes_for(gallery, share)
        assert probes
        for query in vectors[4000:] * subspaces.scales(subspaces.shares(None, share)):
            truth = stored.vectors @ query
            for case, similarity in nearest.nearest_cases(gallery, query, 10, None, probes):
                assert similarity == pytest.approx(truth[int(case.path)], abs=1e-5)
                hits += int(case.path) in np.argsort(-truth)[:10]
        assert hits >= 0.98 * 200


def test_cluster_suggests_k_and_writes_a_sheet_for_each(own_run, tmp_path, command):
    (tmp_path / "flat").mkdir()
    for name, colour, count in (("r", (220, 0, 0), 6), ("g", (0, 220, 0), 5), ("b", (0, 0, 220), 4)):
        for number in range(count):
            Image.new("RGB", (40, 30), tuple(value + number for value in colour)).save(
                tmp_path / "flat" / f"{name}{number}.png"
            )
    assert "Suggesting k = 3" in command("cluster", own_run, tmp_path / "flat").err
    rows = read_csv(own_run / "clusters/clusters.csv")
    assert Counter((row["path"][-6], row["cluster"]) for row in rows) == {("r", "1"): 6, ("g", "2"): 5, ("b", "3"): 4}
    assert np.argmax(Image.open(own_run / "clusters/cluster-02.png").getpixel((80, 110))) == 1
    command("cluster", own_run, tmp_path / "flat", "-k", 2).refused("--overwrite")
    assert len(command("cluster", own_run, tmp_path / "flat", "-k", 2, "--overwrite", "--json").json()) == 15
    assert len(list((own_run / "clusters").glob("*.png"))) == 2


def test_a_loaded_model_notices_that_its_run_was_trained_anew(own_run, table, quick, pictures):
    old = lookalike.load(own_run)
    old.search(pictures[0])
    lookalike.train(table, own_run, seed=1, subspaces=2, overwrite=True, **quick).index(table)
    with pytest.raises(lookalike.LookalikeError, match="another model"):
        old.search(pictures[0])


def test_a_few_odd_cases_do_not_silence_the_warning(own_run, tmp_path):
    for number, colour in enumerate(["blue", "green", "black"]):
        Image.new("RGB", (96, 72), colour).save(tmp_path / f"{number}.png")
    limit = Familiarity.read(own_run / "gallery").limit
    (tmp_path / "odd.csv").write_text("path,group\n" + "".join(f"{n}.png,{group}\n" for n, group in enumerate("acd")))
    lookalike.load(own_run).index(tmp_path / "odd.csv")
    assert Familiarity.read(own_run / "gallery").limit < 1.2 * limit


def test_moved_files_keep_their_case_and_folder_names_are_no_labels_unless_asked(
    own_run, new_images, pictures, tmp_path
):
    model, before = lookalike.load(own_run), len(training(own_run))
    model.index(new_images, include_held_out=True)
    (tmp_path / "moved").mkdir()
    new_images.rename(tmp_path / "moved/Jane Doe")
    changes = model.index(tmp_path / "moved", include_held_out=True)
    assert (len(changes["added"]), len(changes["updated"])) == (0, 12)
    rows = everything(own_run, pictures[0])
    assert len(rows) == before + 12
    assert [row["label"] for row in rows if "Jane" in row["path"]] == [None] * 12
    model.index(tmp_path / "moved", folder_labels=True, include_held_out=True)
    assert len(model.search(pictures[0], 100, where="label==jane doe")) == 12


def test_pruning_one_table_spares_what_another_lists(own_run, new_images, tmp_path):
    model, listing, shared = lookalike.load(own_run), tmp_path / "review.csv", training(own_run)[0].path
    listing.write_text(f"path\n{shared}\n{new_images / '0.png'}\n")
    model.index(listing)
    listing.write_text(f"path\n{new_images / '1.png'}\n")
    assert model.index(listing, prune=True)["removed"] == [str(new_images / "0.png")]
    assert model.search(shared, 1)[0]["path"] == str(shared)


def test_spellings_from_different_tables_are_joined(own_run, new_images, pictures):
    model = lookalike.load(own_run)
    for number, (title, label) in enumerate([("age", "plain"), ("Age", "Plain")]):
        (new_images / f"{number}.csv").write_text(f"path,label,{title}\n{number}.png,{label},60\n")
        model.index(new_images / f"{number}.csv", keep_columns=["age"])
    assert [(row["label"], row["columns"]) for row in model.search(pictures[0], where="age=60")] == [
        ("plain", {"age": "60"})
    ] * 2


@pytest.mark.parametrize("options", [{}, {"exclude_own_group": True, "where": "label!=plain"}, {"each_class": True}])
def test_queries_in_one_batch_find_what_they_find_alone(options, finished_run, pictures):
    model, queries = lookalike.load(finished_run), pictures[:24:3]
    together = model.search(queries, 3, **options)
    alone = [row for query in queries for row in model.search(query, 3, **options)]
    assert len(together) == len(alone) >= 3 * len(queries)
    for first, second in zip(together, alone, strict=True):
        assert first | {"similarity": pytest.approx(first["similarity"], abs=1e-5)} == second
