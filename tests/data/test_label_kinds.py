"""A new kind of label needs one class, because no other code asks which kind it has."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image

import lookalike
from lookalike.data import reading
from lookalike.data.labels import KINDS, Classes, Findings, Grades, LabelKind, read_kind
from lookalike.data.labels.reporting import Wording
from lookalike.data.reading import convert_labels_for_model


@dataclass(frozen=True)
class Hours(LabelKind):
    """Positions on a clock face, where the last hour lies beside the first."""

    count: int

    name = "hours"
    subgroup_metrics = ("accuracy", "ndcg_at_10")
    wording = Wording(
        noun="hour",
        near_neighbours="lie near the query on the clock face",
        match="the same hour",
        relevance="Relevance fell with the angle between two hours.",
        unknown_classes="The model never saw these hours.",
    )

    @classmethod
    def from_stored(cls, stored):
        return cls(stored["hours"]) if "hours" in stored else None

    def stored(self):
        return super().stored() | {"hours": self.count}

    def adopt(self, labels, read_as, classes, columns):
        return self, {}

    def values_of(self, names):
        return np.array([int(name or 0) for name in names])

    def relevance(self, ours, theirs):
        steps = np.abs(ours.values[:, None] - theirs.values)
        return (1 - 2 * np.minimum(steps, self.count - steps) / self.count).astype(np.float32)

    def typed_label(self, text, table):
        return str(int(text) % self.count)

    def card_sentences(self):
        return [f"The clock has {self.count} hours."]


@pytest.mark.usefixtures("undrawn_plots")
def test_a_fourth_kind_is_trained_stored_scored_and_reported(tmp_path, monkeypatch, quick_flags, command):
    monkeypatch.setitem(KINDS, Hours.name, Hours)
    # This stands in for the flag that would select the kind.
    monkeypatch.setattr(
        reading, "order_as_grades", lambda dataset, settings: convert_labels_for_model(dataset, Hours(4), [])
    )
    rng, rows = np.random.default_rng(0), []
    for row in range(80):
        colour = 128 + 90 * np.array([np.cos(row * np.pi / 2), np.sin(row * np.pi / 2), 0])
        Image.fromarray(rng.normal(colour, 20, (32, 32, 3)).clip(0, 255).astype(np.uint8)).save(tmp_path / f"{row}.png")
        rows.append({"path": f"{row}.png", "label": row % 4, "group": row})
    pandas.DataFrame(rows).to_csv(tmp_path / "cases.csv", index=False)
    run = tmp_path / "run"

    command("run", tmp_path / "cases.csv", "-o", run, *quick_flags)
    model = lookalike.load(run)
    assert model.metrics["label_kind"] == "hours" and model.metrics["chance_ndcg_at_10"] < model.metrics["ndcg_at_10"]
    report = (run / "report.html").read_text(encoding="utf-8")
    assert Hours.wording.relevance in report and "on the clock face" in report and "for each hour" in report
    assert "The clock has 4 hours." in (run / "model-card.md").read_text(encoding="utf-8")
    assert "of the model's 4 hours" in model.predict([tmp_path / "0.png"]).notes[0]
    command("audit", run)
    assert len(pandas.read_csv(run / "audit" / "labels.csv")) > 0


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        (Classes(), {"findings": False, "grades": []}),
        (Findings(), {"findings": True, "grades": []}),
        (Grades(("low", "high")), {"findings": False, "grades": ["low", "high"]}),
    ],
)
def test_the_stored_form_is_that_of_earlier_releases(kind, stored):
    assert kind.stored() == stored and read_kind(stored) == kind


@pytest.mark.parametrize("stored", [{"hours": 4}, {"grades": "low"}, "classes"])
def test_an_unknown_kind_is_not_taken_for_classes(stored):
    with pytest.raises(ValueError, match="not a known kind"):
        read_kind(stored)


def test_no_other_python_code_or_template_asks_for_the_kind():
    names = "|".join(KINDS)
    classes = "|".join(kind.__name__ for kind in KINDS.values())
    asking = re.compile(
        rf"""kind\.({names})\b(?!\()|kind(\.name|"\]|"\)|_of\(\w+\))? (==|!=|in) \(?"({names})"|"""
        rf"(isinstance|issubclass)\(.*\b({classes})\b|(==|!=| is) ({classes})\b|(truths|targets)\.ndim"
    )
    root = Path(lookalike.__file__).parent
    kinds_folder = Path(lookalike.data.labels.__file__).parent
    files = [file for pattern in ("*.py", "*.html") for file in root.rglob(pattern) if file.parent != kinds_folder]
    assert asking.search('metrics["label_kind"] != "findings"') and len(files) > 100
    assert [file.name for file in files if asking.search(file.read_text(encoding="utf-8"))] == []
