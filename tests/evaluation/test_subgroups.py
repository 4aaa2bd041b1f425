from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import pytest

import lookalike
from lookalike.data.dataset import Case, Dataset
from lookalike.errors import LookalikeError
from lookalike.evaluation.subgroups import Column, Partition, _column, _of_column
from lookalike.metrics.predictions import Answers
from lookalike.metrics.retrieval import Embedded
from lookalike.report.prediction_tables import subgroup_remarks


def test_values_of_single_patients_are_pooled_and_a_column_of_them_is_refused():
    samples = [Case(Path(f"{n}.png"), group=f"p{n // 2}") for n in range(40)]
    cells = [
        {"scanner": f"x{n // 2}" if n < 6 else ("GE", "Philips")[n // 2 % 2], "tag": f"t{n // 2}"} for n in range(40)
    ]
    dataset = Dataset(samples, kept={one.path: row for one, row in zip(samples, cells, strict=True)})
    assert _column(dataset, "scanner", "", set()).partition(samples).names == ["GE", "other", "Philips"]
    with pytest.raises(LookalikeError, match="may be ids"):
        _column(dataset, "tag", "", set()).partition(samples)


def sorted_into(cells, bands=""):
    paths = [Path(str(row)) for row in range(len(cells))]
    found = Column("age", dict(zip(paths, cells, strict=True)), bands).partition(list(map(Case, paths)))
    return {name: [cells[row] for row in np.flatnonzero(found.members == n)] for n, name in enumerate(found.names)}


@pytest.mark.parametrize("form", ["{}", "{}.0", "{},0", "{:03d}Y", "{} years"])
def test_numbers_fall_into_quartiles_however_they_are_written(form):
    ages = [form.format(age) for age in range(10, 90, 10)]
    assert sorted_into([*ages, "", "NA"]) == {
        "under 30": ages[:2],
        "30 to under 50": ages[2:4],
        "50 to under 70": ages[4:6],
        "70 and over": ages[6:],
        "not given": ["", "NA"],
    }


def test_bands_of_ones_own_and_categories():
    assert sorted_into(["59", "60", "90+"], ":60") == {"under 60": ["59"], "60 and over": ["60", "90+"]}
    assert sorted_into(["male", "F", "Male ", "male"]) == {"F": ["F"], "male": ["male", "Male ", "male"]}
    assert list(sorted_into(["10", "2", "1", "1.0", "1"])) == ["1", "2", "10"]
    assert sorted_into(["+", "-", "", "Not given"]) == {"+": ["+"], "-": ["-"], "not given": ["", "Not given"]}
    assert list(sorted_into(["None", "Mild"])) == ["Mild", "None"]
    assert sorted_into(["3", "-"], ":2") == {"2 and over": ["3"], "not given": ["-"]}
    assert len(sorted_into(list(map(str, range(12))), ":each")) == 12


@pytest.mark.parametrize(
    ("cells", "bands", "words"),
    [
        ([*map(str, range(20)), "about 40"], "", "not clearly numbers.*about 40"),
        ([*(f"{n} mm" for n in range(20)), "3 cm"], "", "one unit.*3 cm"),
        (["50-69", "70-79"], ":60", "cuts through '50-69'"),
        ([f"site {n}" for n in range(60)], "", "up to 50"),
        (["", "n/a"], "", "blank"),
    ],
)
def test_a_column_in_doubt_is_refused(cells, bands, words):
    with pytest.raises(lookalike.LookalikeError, match=words):
        sorted_into(cells, bands)


def scored(seed, accuracies, count=600):
    rng = np.random.default_rng(seed)
    labels, members, groups = rng.integers(2, size=count), np.arange(count) % len(accuracies), np.arange(count)
    predicted = np.where(rng.random(count) < np.array(accuracies)[members], labels, 1 - labels)
    answers = Answers(np.eye(2)[predicted], predicted, None, labels, groups, ["a", "b"])
    queries = SimpleNamespace(model=Embedded(rng.normal(size=(count, 2)), labels, groups))
    partition = Partition(list("uvwxyz"[: len(accuracies)]), members)
    return _of_column(SimpleNamespace(queries=queries, answers=answers, retrieval=None), partition)


def test_a_real_gap_is_flagged_and_noise_among_many_subgroups_is_not():
    (remark,) = subgroup_remarks({"subgroups": {"site": scored(0, [0.87, 0.87, 0.65])}})
    assert remark.startswith("Where site is w, the model does worse") and "balanced accuracy" in remark
    alarms = ["does worse" in str(subgroup_remarks({"subgroups": {"": scored(n, [0.8] * 6)}})) for n in range(15)]
    assert sum(alarms) <= 1


def with_other_mix(seed, loss=0.0, count=1200):
    """The old have more of the hard class, and within each class are right less often by `loss`."""
    rng, is_old, groups = np.random.default_rng(seed), np.arange(count) % 4 == 0, np.arange(count)
    labels = (rng.random(count) < np.where(is_old, 0.6, 0.1)).astype(int)
    predicted = np.where(rng.random(count) < np.array([0.95, 0.5])[labels] - loss * is_old, labels, 1 - labels)
    answers = Answers(np.eye(2)[predicted], predicted, None, labels, groups, ["nv", "mel"])
    queries = SimpleNamespace(model=Embedded(np.zeros((count, 2)), labels, groups))
    partition = Partition(["young", "old"], is_old.astype(int))
    column = _of_column(SimpleNamespace(queries=queries, answers=answers, retrieval=None), partition)
    frame = pandas.DataFrame({"old": is_old, "label": labels, "right": predicted == labels})
    return column, frame


def test_a_gap_that_the_mix_of_classes_explains_is_not_called_worse(monkeypatch):
    monkeypatch.setattr("lookalike.evaluation.subgroups.predictability", lambda *_: None)
    column, frame = with_other_mix(0)
    gap = column["values"]["old"]["gaps"]["accuracy"]
    mix = frame[frame.old].label.value_counts(normalize=True)
    assert gap["verdict"] == "lower" and gap["mix_may_explain"]
    assert gap["same_mix"]["against"] == pytest.approx((frame[~frame.old].groupby("label").right.mean() * mix).sum())

    def claims(loss):
        remarks = (subgroup_remarks({"subgroups": {"age": with_other_mix(seed, loss)[0]}}) for seed in range(8))
        return sum("old, the model does worse" in str(of_seed) for of_seed in remarks)

    assert (claims(0), claims(0.25)) == (0, 8)


def test_subgroups_of_a_run_agree_with_its_table_of_predictions(table, quick, tmp_path, command, monkeypatch):
    monkeypatch.setattr("lookalike.report.page.report_plots", lambda *_: {})
    frame = pandas.read_csv(table).assign(Sex=["f", "f", "m", "m"] * 30, age=np.arange(120) // 2 + 20)
    frame.assign(twin=frame["group"]).to_csv(data := tmp_path / "cases.csv", index=False)
    run = lookalike.train(data, tmp_path / "run", images=table.parent, **quick).path
    metrics = lookalike.evaluate(run, by="sex,age:50")
    said = pandas.read_csv(run / "predictions.csv").assign(right=lambda one: one["label"] == one["predicted"])
    truth = frame.set_index(frame["path"].map(lambda path: str(table.parent / path))).loc[said["path"]]
    assert list(said["by_Sex"]) == list(truth["Sex"])
    assert list(said["by_age"] == "under 50") == list(truth["age"] < 50)
    for title, column in metrics["subgroups"].items():
        found = {name: own["accuracy"] for name, own in column["values"].items()}
        assert found == pytest.approx(said.groupby(f"by_{title}")["right"].mean().to_dict())
    assert metrics["accuracy"] == pytest.approx(said["right"].mean())
    assert "Sensitivity by Sex" in (run / "report.html").read_text(encoding="utf-8")
    assert "checked for differences by Sex, age," in (run / "model-card.md").read_text(encoding="utf-8")
    command("evaluate", run, "--by", "height").refused("no column 'height'", "--by")
    command("evaluate", run, "--by", "label").refused("holds the classes")
    command("evaluate", run, "--by", "twin:each").refused("may be ids")
    command("evaluate", run, "--by", "twin").refused("Names are hidden")
    assert {"metrics.json", "model-card.md"} < set(lookalike.load(run).remove(cases=said["path"][0])["deleted"])
