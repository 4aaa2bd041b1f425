import shutil

import numpy as np
import pytest
from helpers import read, scene

import lookalike
from lookalike.data.labels import Findings
from lookalike.errors import LookalikeError

SIZES = {"train": 24, "val": 8, "test": 8}


def arrays(mode="RGB"):
    seeds, found = iter(range(99)), {}
    for split, count in SIZES.items():
        found[f"{split}_images"] = np.stack([scene(next(seeds), (36, 28)).convert(mode) for _ in range(count)])
        found[f"{split}_labels"] = np.arange(count, dtype=np.uint8)[:, None] % 2
    return found


@pytest.mark.parametrize(("mode", "save"), [("RGB", np.savez_compressed), ("L", np.savez)])
def test_each_image_has_its_own_pixels_label_and_split(mode, save, tmp_path):
    save(tmp_path / "a.npz", **(stored := arrays(mode)))
    samples = read(tmp_path / "a.npz").cases
    assert len(samples) == 40
    for sample in samples:
        row = int(sample.path.name.removeprefix(f"{sample.split}_"))
        assert sample.label == str(stored[f"{sample.split}_labels"][row, 0])
        assert (lookalike.read_image(sample.path) == np.atleast_3d(stored[f"{sample.split}_images"][row])).all()
    with pytest.raises(LookalikeError, match="no such image"):
        lookalike.read_image(tmp_path / "a.npz/test_00008")
    save(tmp_path / "a.npz", **stored | {"train_images": 0 * stored["train_images"]})
    assert lookalike.read_image(samples[0].path).max() == 0


def test_a_column_for_each_finding(tmp_path):
    marks = np.array([[0, 0, 0], [1, 0, 1]] * 4, np.uint8)
    np.savez(tmp_path / "a.npz", train_images=np.zeros((8, 28, 28), np.uint8), train_labels=marks)
    dataset = read(tmp_path / "a.npz")
    assert dataset.kind == Findings() and dataset.labels()[:2].tolist() == ["No Finding", "0|2"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"val_images": np.zeros((8, 28, 28, 28, 3), np.uint8)}, "They must be"),
        ({"val_images": np.zeros((8, 3, 28, 28), np.uint8)}, "They must be"),
        ({"val_images": np.zeros((8, 28, 28))}, "uint8"),
        ({"val_images": np.zeros((8, 28, 28), np.uint8, order="F")}, "C order"),
        ({"val_labels": np.zeros(7, int)}, "there are 8 images"),
        ({"val_labels": np.zeros((8, 14), int)}, "how many labels"),
        ({"val_labels": np.full(8, 0.5)}, "whole numbers"),
        ({"val_labels": np.array([{}] * 8)}, "Cannot read the archive"),
    ],
)
def test_an_archive_in_another_form_is_refused(change, words, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays() | change)
    with pytest.raises(LookalikeError, match=words):
        read(tmp_path / "a.npz")


def test_a_cut_file_and_one_of_embeddings_are_refused(tmp_path, command):
    np.savez(tmp_path / "a.npz", paths=["a"], embeddings=[[1.0]])
    command("inspect", tmp_path / "a.npz").refused("not laid out as MedMNIST", "embeddings")
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:100])
    command("inspect", tmp_path / "a.npz").refused("Download or save it again")


@pytest.mark.usefixtures("undrawn_plots")
def test_a_run_on_an_archive_searches_prunes_nothing_and_follows_it(quick, tmp_path, command, undrawn_plots):
    (tmp_path / "old").mkdir()
    np.savez_compressed(archive := tmp_path / "old/a.npz", **(stored := arrays()))
    model = lookalike.run(archive, tmp_path / "run", **quick)
    assert model.metrics["queries"] == 8
    assert model.search(stored["train_images"][5], k=1)[0]["path"] == str(archive / "train_00005")
    assert len(lookalike.predict(model, archive / "test_00001")) == 1
    changes = model.index(archive, prune=True, include_held_out=True)
    assert (len(changes["added"]), changes["removed"], changes["unchanged"]) == (16, [], 24)
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert command("relocate", model.path, tmp_path / "new").code == 0
    assert lookalike.evaluate(model, report=False)["map_at_r"] == pytest.approx(model.metrics["map_at_r"])
    assert model.search(tmp_path / "new/a.npz/val_00002", k=1)[0]["path"] == str(tmp_path / "new/a.npz/val_00002")


def test_the_published_files(real_data):
    facts = lookalike.inspect(real_data / "medmnist/breastmnist.npz")
    assert (facts["splits"], facts["formats"]) == ({"train": 546, "val": 78, "test": 156}, {"NumPy array": 780})
