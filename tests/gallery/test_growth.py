import numpy as np
import pytest
from helpers import scene
from lancedb.table import LanceTable

import lookalike
from lookalike.gallery import maintenance, updating, upkeep
from lookalike.gallery.store import Gallery, GalleryCase
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Encoder

PREVIEW_BYTES = 8000


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def put(gallery, numbers, rng):
    vectors = rng.normal(size=(len(numbers), 8)).astype(np.float32)
    previews = [rng.bytes(PREVIEW_BYTES) for _ in numbers]
    gallery.put([GalleryCase(str(number)) for number in numbers], Encoded(vectors, vectors), previews)


@pytest.fixture
def gallery(tmp_path):
    example = np.zeros((1, 8), np.float32)
    gallery = Gallery.open_or_create(tmp_path, "model", Encoded(example, example))
    for start in range(0, 256, 32):
        put(gallery, range(start, start + 32), np.random.default_rng(start))
    return gallery


def test_small_changes_neither_swell_nor_rewrite_the_gallery(gallery):
    rng, written = np.random.default_rng(1), {}
    for number in [*range(256, 286), *rng.permutation(256)[:30]]:
        put(gallery, [number], rng)
        assert size(gallery.folder) <= 1.3 * PREVIEW_BYTES * len(gallery)
        written |= {file: file.stat().st_size for file in gallery.folder.rglob("data/*")}
    assert sum(written.values()) < 4 * PREVIEW_BYTES * len(gallery)
    assert gallery.table.stats()["fragment_stats"]["num_fragments"] <= 24
    for number in range(5, 256, 64):
        gallery.erase([GalleryCase(str(number)).id])
        assert size(gallery.folder) <= 1.1 * PREVIEW_BYTES * len(gallery)
    assert len(gallery) == 282


def test_a_reader_whose_version_is_deleted_reads_the_new_one(gallery):
    reader, attempts = Gallery(gallery.folder, "model"), []

    def overtaken():
        attempts.append(reader.table.version)
        reader.table.checkout(reader.table.version)
        try:
            if len(attempts) < 3:
                gallery.erase([GalleryCase(str(len(attempts))).id])
            return reader.table.search().select(["preview"]).limit(None).to_arrow()
        finally:
            reader.table.checkout_latest()

    assert len(reader.read(overtaken)) == 254
    assert len(attempts) == 3

    next(gallery.folder.rglob("data/*")).unlink()
    with pytest.raises(lookalike.LookalikeError, match="Cannot use the gallery"):
        Gallery(gallery.folder, "model").cases()


def test_files_that_outlast_an_erasure_are_reported(gallery, monkeypatch):
    monkeypatch.setattr(maintenance, "_COARSEST_FILE_TIME", 0)
    (gallery.folder / "cases.lance/data/copy.bak").write_bytes(b"a preview")
    with pytest.raises(lookalike.LookalikeError, match="may hold removed cases"):
        gallery.erase([])


def test_the_warning_is_calibrated_again_once_enough_has_changed(own_run, tmp_path, monkeypatch):
    model, calibrations = lookalike.load(own_run), []
    monkeypatch.setattr(upkeep, "_CHANGED_SHARE", 0.03)
    monkeypatch.setattr(upkeep, "_calibrate", lambda *_: calibrations.append(len(list(folder.iterdir()))))
    (folder := tmp_path / "new").mkdir()
    for number in range(4):
        scene(number).save(folder / f"{number}.png")
        model.index(folder)
    assert calibrations == [3]


def test_new_images_cost_no_pass_over_the_gallery_for_each_transaction(own_run, tmp_path, monkeypatch):
    monkeypatch.setattr(updating, "CASES_IN_A_TRANSACTION", 2)
    monkeypatch.setattr(updating, "_MOST_LOOKED_UP", 0)
    monkeypatch.setattr(LanceTable, "merge_insert", None)
    passes, select = [], Gallery.select
    monkeypatch.setattr(Gallery, "select", lambda *arguments: passes.append(1) or select(*arguments))
    (folder := tmp_path / "new").mkdir()
    model, counts = lookalike.load(own_run), []
    for total in (2, 10):
        for number in range(known := len(list(folder.iterdir())), total):
            scene(number).save(folder / f"{number}.png")
        passes.clear()
        changes = model.index(folder)
        assert (len(changes["added"]), changes["unchanged"]) == (total - known, known)
        counts.append(len(passes))
    assert counts[0] == counts[1]


def test_only_the_validation_images_that_are_kept_are_embedded(own_run, monkeypatch):
    monkeypatch.setattr(upkeep, "_MOST_KEPT", 9)
    embedded, encode = [], Encoder.encode_images
    monkeypatch.setattr(Encoder, "encode_images", lambda own, images: embedded.extend(images) or encode(own, images))
    (own_run / "gallery/validation.safetensors").unlink()
    model = lookalike.load(own_run)
    assert len(upkeep.validation_appearances(model._run, model._encoder)) == len(embedded) == 9


def test_what_a_kill_leaves_of_embeds_output_goes_with_its_parts(finished_run, pictures, tmp_path, command):
    arguments, left = ("embed", finished_run, pictures[0].parent, "-o", tmp_path / "a.npz"), []

    def killed(*_):
        left.extend(path.name for path in tmp_path.iterdir())
        raise lookalike.LookalikeError("Killed.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookalike.api.embedding.npy.write_array_header_1_0", killed)
        command(*arguments).refused("Killed")
    assert left == [".a.npz.parts"] and command(*arguments).code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]
    assert len(np.load(tmp_path / "a.npz")["embeddings"]) == len(pictures)
