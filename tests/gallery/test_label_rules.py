"""Whatever the page accepts comes back unchanged from the table of labels."""

from contextlib import suppress

import pytest
from helpers import read

import lookalike
from lookalike.data.labels import Classes, Findings
from lookalike.gallery.labelling import Labelling

AWKWARD = [
    *("1", "1.0", "1.00", "01", "-1", "0", "2.0", "2", "1,5", "1e3", "x", "true", "label", "path"),
    *("Mel anoma", "melanoma", "MELANOMA", "mela\u200bnoma", "mela\xadnoma", "\u200b", "\ufeff1", "a\xa0b", "a\nb"),
    *("Straße", "STRASSE", "e\u0301", "\xe9", "=1+1", "'a", '"a', "a\\", "@a", "+"),
    *("#N/A", "#REF!", "NA", "nan", "None", "null", "unknown", "-", "?", "why?", "No Finding", "no_finding"),
    *("[]", "['p', 'q']", "[1, 0]", "(p)", "{}", "set()", "[p|q]", "p|q", "p|1.0", "p|NA", "p|q?", "|"),
    *("p and q", "p", "q", "p;r", "r,s", "r", "s", "p/r"),
]


def opened(run, kind):
    searcher = lookalike.load(run)._searcher
    model = searcher.encoder.description.model_copy(update={"label_kind": kind})
    return Labelling(searcher.run, searcher.gallery, model), searcher.gallery


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("findings", [False, True])
def test_accepted_labels_survive_the_table(own_run, tmp_path, findings, order):
    labelling, gallery = opened(own_run, Findings() if findings else Classes())
    cases, given = gallery.cases(), {}
    assert len(cases) >= len(AWKWARD)
    for case, text in zip(cases, AWKWARD[::order], strict=False):
        with suppress(lookalike.LookalikeError):
            (given[case.path],) = labelling.label([case.id], text).labels
    assert len(AWKWARD) > len(given) > len(AWKWARD) / 2
    (table := tmp_path / "labels.csv").write_text(labelling.table().text, encoding="utf-8")
    read_back = {str(one.path): one.label for one in read(table, label_separator="|" if findings else None).cases}
    assert {path: read_back[path] for path in given} == given


def test_another_spelling_joins_its_class_unless_it_corrects_the_only_case(own_run):
    labelling, gallery = opened(own_run, Classes())
    first, second = ([case.id] for case in gallery.cases()[:2])
    assert [labelling.label(*edit).labels for edit in ((first, "1"), (second, "1.0"))] == [["1"], ["1"]]
    assert [labelling.label(first, text).labels for text in ("nae vus", "naevus")] == [["nae vus"], ["naevus"]]
