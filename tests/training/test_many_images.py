"""More images than the cache holds, or than a round should look at."""

import shutil

import numpy as np
import pytest
import torch
from helpers import scene, weights

import lookalike
from lookalike.api import embedding
from lookalike.cache.images import ImageCache
from lookalike.data.sampling import with_classmates
from lookalike.data.views import Views, ViewSettings
from lookalike.inference.encoder import Encoder
from lookalike.storage.cache import Cache
from lookalike.training import trainer


@pytest.mark.parametrize("case", [None, "group"])
def test_images_that_do_not_fit_give_the_same_model(case, table, quick, tmp_path, monkeypatch, capfd):
    options = quick | {"case": case, "steps": 4, "settings": {"budget.live_views": True}}
    roomy = lookalike.train(table, tmp_path / "roomy", **options)
    assert "do not fit" not in capfd.readouterr().err
    monkeypatch.setenv("LOOKALIKE_CACHE_GB", "0.0001")
    tight = lookalike.train(table, tmp_path / "tight", cache_dir=tmp_path / "cache", **options)
    assert "do not fit" in capfd.readouterr().err
    torch.testing.assert_close(weights(tight.path), weights(roomy.path), rtol=1e-3, atol=1e-4)


def test_an_uncached_image_that_changes_is_refused(pictures, tmp_path, monkeypatch):
    paths = [shutil.copy(one, tmp_path) and tmp_path / one.name for one in pictures[:40]]
    monkeypatch.setenv("LOOKALIKE_CACHE_GB", "0.0001")
    images = ImageCache(paths, Views(ViewSettings(image_size=48)), Cache(tmp_path / "cache"))
    row = next(row for row in range(40) if not images.holds(row))
    scene(1).save(paths[row])
    with pytest.raises(lookalike.LookalikeError, match=f"{paths[row].name} has changed"):
        images[row]


def test_a_round_validates_a_sample(table, quick, tmp_path, monkeypatch):
    counts, validate = [], trainer.validate
    monkeypatch.setattr(trainer, "validate", lambda own, *more: counts.append(len(own[0])) or validate(own, *more))
    monkeypatch.setattr("lookalike.training.fitting.MOST_VALIDATED", 10)
    lookalike.train(table, tmp_path, **quick | {"steps": 2})
    assert set(counts) == {8} and (tmp_path / "split.csv").read_text().count(",val,") == 16


@pytest.mark.parametrize("classes", [3, 400, 20_000])
def test_a_samples_queries_keep_classmates(classes):
    labels = np.arange(100_000) % classes
    rows = with_classmates(1000, np.arange(100_000), labels)
    assert 1000 <= len(rows) <= 1010 and np.mean(np.bincount(labels[rows])[labels[rows]] > 1) > 0.95


def test_embed_goes_on_where_it_stopped_and_redoes_only_what_changed(finished_run, pictures, tmp_path, command):
    (data := tmp_path / "data").mkdir()
    paths = [shutil.copy(one, data) for one in pictures[:20]]
    (data / "0 broken.png").write_text("no image")
    read, encode_items, out = [], Encoder.encode_items, tmp_path / "out/a.npz"

    def stopping(self, items, skipped):
        if len(read) == 3:
            read.append(None)
            raise KeyboardInterrupt
        read.append(items[0])
        return encode_items(self, items, skipped)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embedding, "_IMAGES_IN_A_PART", 5)
        patch.setattr(Encoder, "encode_items", stopping)
        assert command("embed", finished_run, data, "-o", out).code == 130
        scene(1).save(paths[6])
        assert "broken.png" in command("embed", finished_run, data, "-o", out).err
    assert [str(one) for one in read[4:]] == [paths[4], paths[14], paths[19]] and list(out.parent.iterdir()) == [out]
    with np.load(out) as stored:
        assert stored["paths"].tolist() == paths
        np.testing.assert_allclose(stored["embeddings"], lookalike.load(finished_run).embed(paths), atol=1e-5)
