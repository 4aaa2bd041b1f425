"""Two processes under torchrun, on gloo."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, SPLITTING, as_flags, history, torchrun, weights
from torchrun_worker import watch

import lookalike
from lookalike.cli import main
from lookalike.config.recipes import METHODS
from lookalike.networks.distributed import ProcessGroup

RESNET = ["--backbone", "test_resnet", "--no-pretrained", "--image-size", "32x48", "--steps", "4", "--dim", "32"]
# Fifteen images, which two processes cannot share evenly.
FROZEN_NORM = {"backbone.freeze_batch_norm": True, "batch.classes": 5, "batch.per_class": 3, "budget.rounds": 1}
ON_A_CPU = ["--device", "cpu", *as_flags({"hardware.precision": "float32"})]
CASES = [*METHODS, "resnet", "other-tasks", "in-passes", "learners"]


@pytest.fixture(scope="module")
def commands(table, quick, quick_flags):
    flags = {name: ["--method", name, *quick_flags, *as_flags({"budget.rounds": 3})] for name in METHODS}
    flags["adsl"] = ["--method", "adsl", *quick_flags, *as_flags(SPLITTING)]
    flags["resnet"] = ["--method", "single", "--loss", "margin", *RESNET, *as_flags(FROZEN_NORM)]
    flags["other-tasks"] = [*flags["diva"], "--set", 'objective.tasks=["rotnet","deepcluster","instance"]']
    flags["in-passes"] = [*flags["resnet"], "--set", "hardware.images_per_pass=3"]
    flags["batch-norm"] = ["--method", "diva", *RESNET, "--refit", *as_flags({"budget.rounds": 2})]
    flags["learners"] = [*flags["auto"], "--learners", str(quick["backbone"])]
    commands = {name: ["train", str(table), *ON_A_CPU, *own] for name, own in flags.items()}
    return commands | {"run": ["run", str(table), "--device", "cpu", "--json", *quick_flags]}


PREEMPTED = """
import os, signal, sys
from lookalike.cli import main
from lookalike.training import trainer
from torchrun_worker import watch

def fatal(self, number, rng, step=trainer.Trainer._step):
    if number == 2 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGTERM)
    return step(self, number, rng)

watch(setattr)
trainer.Trainer._step = fatal
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def terminated(commands, workplace):
    (workplace / "preempted.py").write_text(PREEMPTED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        return torchrun(2, workplace / "preempted.py", *commands["adsl"], "-o", workplace / "cut")


@pytest.fixture(scope="module")
def finished(commands, terminated, workplace):
    """All commands in one launch, since starting the processes takes longer than they do."""
    plan = commands | {"cut": [*commands["adsl"], "--resume"]}
    (workplace / "plan.json").write_text(
        json.dumps({name: [*arguments, "-o", str(workplace / name)] for name, arguments in plan.items()})
    )
    result = torchrun(2, ROOT / "tests/torchrun_worker.py", workplace / "plan.json")
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def folder(finished, workplace):
    return workplace


def seen_by(folder, name):
    return [torch.load(folder / f"{name}-{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.mark.parametrize("name", CASES)
def test_the_gradients_are_those_of_one_process_on_the_joined_batch(name, commands, folder, tmp_path, monkeypatch):
    alone = watch(monkeypatch.setattr)
    main([*commands[name], "-o", str(tmp_path)])
    assert max(gradient.abs().max() for gradient in alone["gradients"][1]) > 1e-3
    for seen in seen_by(folder, name):
        torch.testing.assert_close(seen["gradients"], alone["gradients"], rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", [*CASES, "batch-norm"])
def test_weights_clusters_and_queue_agree_and_one_process_writes(name, folder):
    first, second = seen_by(folder, name)
    torch.testing.assert_close(first["state"]["model"], second["state"]["model"], rtol=0, atol=0)
    for key, value in first["state"]["objective"].items():
        assert "running_" in key or torch.equal(value, second["state"]["objective"][key])
    np.testing.assert_equal(*(seen["state"]["schedule"].get("learners") for seen in (first, second)))
    assert first["writes"] > 0 == second["writes"]


def test_adsl_splits(folder):
    first, second = seen_by(folder, "adsl")
    assert len(first["state"]["sizes"]) == 2
    assert first["state"]["sizes"] == second["state"]["sizes"] == history(folder / "adsl")[-1]["sizes"]
    assert set(second["state"]["schedule"]["learners"]) == {0, 1}


def test_sigterm_to_one_process_checkpoints_all_ranks_and_it_resumes_exactly(terminated, finished, folder):
    assert terminated.returncode != 0 and "checkpoint after step 3" in terminated.stderr, terminated.stderr
    assert "Continuing after step 3" in finished.stderr
    assert any(past["split"] for past in history(folder / "cut"))
    torch.testing.assert_close(weights(folder / "adsl"), weights(folder / "cut"), rtol=0, atol=0)


def test_the_command_prints_one_result(commands, finished, folder):
    assert json.loads(finished.stdout)["nmi"] == json.loads((folder / "run/metrics.json").read_text())["nmi"]
    # The resumed command had begun after its first round, and one command trains two learners.
    assert finished.stderr.count("Round 1/") == len(commands) + 1


SHARING = """
import os, signal, sys
import torch
from lookalike.cli import main
from lookalike.gallery import store, updating
from lookalike.inference.encoder import Encoder

def counting(self, images, encode=Encoder.encode_images):
    print(len(images), file=open(f"{out}/embedded-{os.environ['RANK']}", "a"))
    return encode(self, images)

def fatal(self, *arguments, put=store.Gallery.put, **options):
    assert os.environ["RANK"] == "0"
    put(self, *arguments, **options)
    if is_first:
        os.kill(os.getpid(), signal.SIGKILL)

Encoder.encode_images, store.Gallery.put = counting, fatal
run, data, out = sys.argv[1:]
if is_first := not os.path.exists(f"{out}/a.npz"):
    torch.distributed.init_process_group("gloo")  # For several commands. The second launch makes its own.
    main(embed := ["embed", run, data, "-o", f"{out}/a.npz", "--device", "cpu"])
    try:
        main(embed)
        open(f"{out}/released-{os.environ['RANK']}", "w")
    except SystemExit:
        open(f"{out}/refused-{os.environ['RANK']}", "w")
main(["index", run, data, "--json", "--include-held-out", "--device", "cpu"])
"""


def test_embed_and_index_share_the_images_and_go_on_after_a_kill(own_run, pictures, tmp_path):
    shutil.rmtree(own_run / "gallery")
    data = shutil.copytree(pictures[0].parent, tmp_path / "data")
    (data / "zz.png").write_text("no image")
    (tmp_path / "sharing.py").write_text(SHARING)
    assert torchrun(2, tmp_path / "sharing.py", own_run, data, tmp_path).returncode != 0
    assert (tmp_path / "refused-0").exists() and (tmp_path / "released-1").exists()
    second = torchrun(2, tmp_path / "sharing.py", own_run, data, tmp_path)
    assert second.returncode == 0, second.stderr
    changes, model = json.loads(second.stdout), lookalike.load(own_run)
    assert (changes["unchanged"], len(changes["added"])) == (16, 104) and second.stderr.count("zz.png") == 1
    counts = [sum(map(int, (tmp_path / f"embedded-{rank}").read_text().split())) for rank in (0, 1)]
    assert sum(counts) == 2 * 120 + 16 and min(counts) > 120  # The 16 of validation calibrate the gallery.
    vectors = model.embed(pictures)
    np.testing.assert_allclose(np.load(tmp_path / "a.npz")["embeddings"], vectors, atol=1e-5)
    found = {Path(row["path"]).name: row["similarity"] for row in model.search(pictures[0], 120)}
    np.testing.assert_allclose([found[one.name] for one in pictures], vectors @ vectors[0], atol=1e-4)


@pytest.mark.parametrize(("count", "size"), [(15, 2), (64, 8), (7, 7), (10, 4)])
def test_shares_cover_a_batch_once(count, size):
    shares = [range(count)[ProcessGroup(rank, size).shard(count)] for rank in range(size)]
    assert [row for share in shares for row in share] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
