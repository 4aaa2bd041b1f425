import shutil

import pytest

import lookalike
from lookalike.data.split_file import read_split
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, cache_of, caches_holding, record_training_cache


@pytest.fixture
def default(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOKALIKE_CACHE", str(tmp_path / "default"))
    return tmp_path / "default"


def records_in(folder):
    return {path.name for path in folder.glob("*.sqlite")}


@pytest.mark.usefixtures("undrawn_plots")
def test_every_later_use_of_a_run_stays_in_its_cache(default, table, quick, pictures, tmp_path, command):
    run, own, other = tmp_path / "run", tmp_path / "private-cache", tmp_path / "other"
    lookalike.train(table, run, cache_dir=own, **quick).predict(pictures[0])
    (run / "model/predictor.safetensors").unlink()
    assert command("predict", run, pictures[0]).code == command("evaluate", run).code == 0
    lookalike.load(run).index(table)
    assert command("audit", run).code == 0
    assert records_in(own) and not records_in(default)
    holding = [path.name for path in run.rglob("*") if path.is_file() and b"private-cache" in path.read_bytes()]
    assert holding == ["caches.json"]

    lookalike.evaluate(run, cache_dir=other, report=False)
    sample = next(one for one in read_split(run / "split.csv").cases if one.split == "train")

    def holds(folder):
        contents = (path.read_bytes() for path in folder.glob("*.sqlite"))
        return any(sample.digest.encode() in one or bytes.fromhex(sample.digest) in one for one in contents)

    assert holds(own) and holds(other)
    assert command("remove", run, "--case", sample.path).code == 0
    assert not holds(own) and not holds(other)


def test_which_cache_a_run_takes(default, tmp_path, monkeypatch, capfd):
    run = RunFolder(tmp_path / "run")
    run.path.mkdir()
    run.marker.touch()
    record_training_cache(run, Cache())
    monkeypatch.delenv("LOOKALIKE_CACHE")
    assert cache_of(run).folder == default
    monkeypatch.setenv("LOOKALIKE_CACHE", str(tmp_path / "new"))
    assert cache_of(run).folder == tmp_path / "new"
    record_training_cache(run, Cache(tmp_path / "disk/given"))
    assert cache_of(run).folder == tmp_path / "disk/given"
    assert [cache.folder.name for cache in caches_holding(run)] == ["default", "new", "given"]
    shutil.rmtree(tmp_path / "disk")
    assert cache_of(run).folder == tmp_path / "new"
    assert len(caches_holding(run)) == 2 and "nothing is erased" in " ".join(capfd.readouterr().err.split())
