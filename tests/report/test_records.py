"""What a run writes about itself: the model card and the history."""

import json

import pytest
from helpers import history
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lookalike
from lookalike.storage.spreadsheet import read_csv
from lookalike.training import trainer


def test_the_card_gives_the_data_and_the_figures_and_names_no_case(finished_run):
    card = (finished_run / "model-card.md").read_text()
    metrics = json.loads((finished_run / "metrics.json").read_text())
    assert f"| R@1 | {100 * metrics['recall_at_1']:.1f} (" in card
    splits = [row["split"] for row in read_csv(finished_run / "split.csv") if row["label"] == "ringed"]
    assert f"| ringed | {splits.count('train')} | {splits.count('val')} | {splits.count('test')} |" in card
    for words in ("never retrieves its own group", "not a medical device", "No licence was found"):
        assert words in card
    assert "## Summary\n\nResults for 24 test images from 12 groups." in card
    assert "case0" not in card and str(finished_run.parents[1]) not in card


def test_the_history_is_the_same_in_the_csv_file_and_in_tensorboard(table, quick, tmp_path):
    lookalike.train(table, tmp_path, tensorboard=True, settings={"budget.rounds": 3}, **quick)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("validation/nmi")
    rows = read_csv(tmp_path / "history.csv")
    assert [event.step for event in events] == [int(row["step"]) for row in rows] == [4, 8, 12]
    assert [event.value for event in events] == pytest.approx([float(row["val_nmi"]) for row in rows])
    best = [past for past in history(tmp_path) if past["kept"]][-1]
    assert f"| NMI | {100 * best['metrics']['nmi']:.1f} |" in (tmp_path / "model-card.md").read_text()


def test_a_missing_tensorboard_is_named_before_any_work(table, quick_flags, tmp_path, monkeypatch, command):
    monkeypatch.setattr(trainer, "find_spec", lambda name: None)
    command("train", table, "-o", tmp_path / "run", "--tensorboard", *quick_flags).refused("pip install tensorboard")
    assert not (tmp_path / "run").exists()
