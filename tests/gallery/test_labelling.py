import csv
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read
from PIL import Image

import lookalike
from lookalike.data.labels import read_kind
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError
from lookalike.gallery import nearest
from lookalike.gallery.labelling import Labelling, most_useful
from lookalike.gallery.store import NoSuchCase
from lookalike.storage.spreadsheet import write_csv


def opened(run, **kind):
    """The run's labelling, and its cases."""
    searcher = lookalike.load(run)._searcher
    model = searcher.encoder.description
    model = model.model_copy(update={"label_kind": read_kind(kind), "classes": []}) if kind else model
    return Labelling(searcher.run, searcher.gallery, model), sorted(searcher.gallery.cases(), key=lambda one: one.path)


@pytest.mark.parametrize("most_held", [0, 1000])
def test_results_and_filters_follow_edits_and_their_undoing(own_run, monkeypatch, most_held):
    monkeypatch.setattr(nearest, "FEWEST_CASES_FOR_AN_INDEX", most_held)
    model, (labelling, (first, *rest)) = lookalike.load(own_run), opened(own_run)
    other = next(case.label for case in rest if case.label != first.label)

    def nearest_of(label):
        return {(row["path"], row["vote"]) for row in model.search(first.path, 1, where=f"label={label}")}

    assert nearest_of(first.label) == {(first.path, first.label)}
    edit = labelling.label([first.id], f" {other.upper()} ")
    assert edit.labels == [other] and labelling.edited() == {first.id: other}
    assert nearest_of(other) == {(first.path, other)} and (first.path, other) not in nearest_of(first.label)
    labelling.label([first.id, rest[0].id], "new")
    assert nearest_of("new") == {(first.path, "new")} and labelling.counts()["new"] == 2
    assert [labelling.undo().count, labelling.undo(), labelling.history()] == [2, edit, []]
    assert nearest_of("new") == set() and nearest_of(first.label) == {(first.path, first.label)}
    with pytest.raises(NoSuchCase):
        labelling.label([first.id, "0" * 24], "new")


@pytest.mark.usefixtures("no_plots")
def test_the_table_is_text_to_a_spreadsheet_and_trains_a_run(own_run, tmp_path, quick_flags, command):
    (labelling, cases), out, formula = opened(own_run), tmp_path / "labels.csv", '=HYPERLINK("x")'
    labelling.label([case.id for case in cases if case.label == cases[0].label], formula)
    labelling.label([cases[-1].id], "")
    said = command("labels", own_run, "-o", out).err
    command("labels", own_run, "-o", out).refused("--overwrite")
    assert {row["label"] for row in csv.DictReader(out.open()) if "HYPER" in row["label"]} == {f" {formula}"}
    flags = shlex.split(said[said.index("lookalike run") :])[2:-1]
    assert command("train", *flags, tmp_path / "next", *quick_flags, "--method", "untrained").code == 0
    old, new = (read_split(run / "split.csv").cases for run in (own_run, tmp_path / "next"))
    assert {(str(one.path), one.label, one.group, one.split) for one in new} == {
        (str(one.path), formula if (one.label, one.split) == (cases[0].label, "train") else one.label, *rest)
        for one, rest in ((one, (one.group, one.split)) for one in old)
        if str(one.path) != cases[-1].path
    }


def test_findings_and_grades(own_run, tmp_path):
    labelling, cases = opened(own_run, grades=("0", "1", "2"))
    ids = [case.id for case in cases]
    assert labelling.label(ids[:1], "2.0").labels == ["2"] and "0,1,2" in labelling.table().flags
    for wrong, words in ((lambda: labelling.label(ids, "3"), "0, 1, 2"), (lambda: labelling.mark(ids, "a", 1), "no f")):
        with pytest.raises(LookalikeError, match=words):
            wrong()

    labelling, _ = opened(own_run, findings=True)
    for own, text in ((ids, "no finding"), (ids[:1], "Mass|Edema"), (ids[1:2], ""), (ids[2:3], "mass")):
        labelling.label(own, text)
    with pytest.raises(LookalikeError, match="Name the findings"):
        labelling.label(ids, "?")
    labelling.mark(ids[:2], "nodule", True)
    labelling.mark(ids[2:3], "Mass", False)
    expected = ["Edema|Mass|nodule", "nodule|Edema?|Mass?", "No Finding"]
    (tmp_path / "labels.csv").write_text((table := labelling.table()).text)
    read_back = {str(one.path): one.label for one in read(tmp_path / "labels.csv", label_separator="|").cases}
    assert [read_back[case.path] for case in cases[:3]] == expected and table.flags[:2] == ["--label-separator", "|"]


@pytest.mark.usefixtures("no_plots")
def test_edits_outlast_all_but_a_removal(own_run, table, quick_flags, tmp_path, command):
    data, run = shutil.copytree(table.parent, tmp_path / "moved"), own_run
    flags = ["-o", run, *quick_flags, "--method", "untrained"]
    labelling, cases = opened(run)
    labelling.label([case.id for case in cases[:3]], "edited")

    def edited():
        return sorted(Path(case.path).name for case in opened(run)[1] if case.label == "edited")

    names = edited()
    assert command("relocate", run, data).code == 0 and len(edited()) == 3
    assert all(Path(case.path).is_relative_to(data) for case in opened(run)[1])
    assert "edited on the page stay" in command("run", data / table.name, *flags, "--overwrite").err
    assert edited() == names
    Image.open(data / "images" / names[0]).rotate(180).save(data / "images" / names[0])
    write_csv(data / "new.csv", [{"path": f"images/{name}", "label": "theirs"} for name in names[:2]])
    said = command("index", run, data / "new.csv").err
    assert "1 picture with an edited label has changed" in said and "give 1 picture another label" in said
    assert edited() == names[1:] and "1 edited picture is no longer" in command("labels", run).err

    removal = command("remove", run, "--case", data / "images" / names[0], "--case", data / "images" / names[1])
    assert removal.code == 0, removal.err
    log = (run / "label-edits.jsonl").read_text()
    assert [case.digest in log for case in cases[:3]] == [False, False, True] and edited() == names[2:]


def test_doubts_and_suggestions_leave_once_they_are_answered(own_run, command, tmp_path):
    mistyped = zip(opened(own_run)[1][-3::2], ("plian", "rigned"), strict=True)
    write_csv(tmp_path / "typos.csv", [{"path": case.path, "label": label} for case, label in mistyped])
    lookalike.load(own_run).index(tmp_path / "typos.csv")
    labelling, cases = opened(own_run)
    assert labelling.doubts() is None and labelling.suggestions() == []
    labelling.label([case.id for case in cases[:20]], "")
    rows = command("audit", own_run, "--json").json()
    assert len(rows) == len(cases) - 20
    doubts, listed = labelling.doubts(1000), [row for row in rows if row["suggested"] != row["label"]]
    assert [(one.case.path, one.suggested) for one in doubts] == [(row["path"], row["suggested"]) for row in listed]
    labelling.label([doubts[0].case.id], doubts[0].case.label)
    assert labelling.doubts(1000) == doubts[1:] != []

    first, second = labelling.suggestions(2)
    labelling.label([first.id], "new")
    rest = labelling.suggestions(100, skip=[second.id])
    assert sorted(case.id for case in rest) == sorted({case.id for case in cases[:20]} - {first.id, second.id})


def test_suggestions_cover_each_cluster_and_then_seek_the_rare_class():
    rng, clusters = np.random.default_rng(0), np.repeat([0, 1, 2, 3], [80, 40, 20, 10])
    vectors = np.eye(16)[clusters] + 0.05 * rng.normal(size=(150, 16))
    assert clusters[most_useful(vectors, [[]] * 150, 4)].tolist() == [0, 1, 2, 3]
    classes = [["common"] if row % 5 == 0 and row < 140 else ["rare"] * (row == 140) for row in range(150)]
    assert clusters[most_useful(vectors, classes, 1)].tolist() == [3]
