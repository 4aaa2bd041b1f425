"""What a report says in words: how it counts the data, and the summary that the card and the terminal share."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lookalike.cli.printing import print_metrics
from lookalike.data.cases import CaseFiles
from lookalike.data.dataset import Case
from lookalike.data.labels import Findings
from lookalike.data.nouns import Nouns, counts_of
from lookalike.evaluation.protocols import Paired, evaluate_protocols
from lookalike.io.slides import Tiling
from lookalike.metrics.predictions import answers_of, joined
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.trivial import trivial_results
from lookalike.report.drawing import with_contents
from lookalike.report.summary import summary_lines


def cases_of(name, groups, many=True, tiling=None):
    path = Path("/data") / name
    return [Case(path, group=group, images=CaseFiles(path, (path,), tiling).text * many) for group in groups]


@pytest.mark.parametrize(
    ("cases", "joined_by", "grouped_by", "expected"),
    [
        (cases_of("a.png", "ppq"), "stack_id", "the column Patient ID", "3 stacks of 20 slices from 2 patients"),
        (cases_of("a", "ppq"), "series", "DICOM's StudyInstanceUID", "3 series of 20 images from 2 studies"),
        (cases_of("a.nii.gz", "p"), None, "DICOM's PatientID", "1 volume of 20 slices from 1 patient"),
        (cases_of("a.nhdr", "p"), None, "DICOM's PatientID", "1 volume of 20 slices from 1 patient"),
        (cases_of("a.svs", "pq", tiling=Tiling()), None, "the slide", "2 slides of 20 tiles"),
        (cases_of("a", "ppq"), "folder", "the file names", "3 cases of 20 images from 2 groups"),
        (cases_of("a.png", "ppq", False), None, "the column lesion_id", "3 images from 2 lesions"),
        (cases_of("a.png", ["p", "p", ""], False), None, "the column patient", "3 images from 2 groups"),
        (cases_of("a.png", ["", ""], False), None, "", "2 images"),
    ],
)
def test_data_are_counted_in_their_own_words(cases, joined_by, grouped_by, expected):
    assert Nouns.of(cases, joined_by, grouped_by).count(counts_of(cases, 20)) == expected


def test_a_definition_speaks_of_stacks():
    assert Nouns("stack").reword("An image's imaged images") == "A stack's imaged stacks"


def test_findings_that_are_never_found_and_a_trivial_search_come_first(capsys):
    kind, rng, groups = Findings(), np.random.default_rng(0), np.arange(400)
    truth = kind.numbered(["No Finding"] * 280 + ["a"] * 40 + ["b"] * 40 + ["c"] * 40, ["a", "b", "c"])
    # The labels form clusters, but each image with a finding is nearest to one image without any.
    twins = np.eye(280)[groups % 280]
    vectors = np.hstack([truth.values, 2 * twins]) + 0.01 * rng.normal(size=(400, 284))
    metrics = evaluate_protocols(Paired(Embedded.of(vectors, truth, groups, False), None), None, truth.names)
    answers = answers_of(kind, truth.truths(3) * np.array([0.9, 0.4, 0.4]), None, None, truth, groups)
    metrics = joined(metrics, answers.metrics()) | {"label_kind": kind.name, "split": "test"}
    print_metrics(metrics | {"alarms": trivial_results(metrics)}, as_json=False)
    printed = capsys.readouterr().out
    assert "it finds no case of 2 of the 3 findings in the test images: b, c." in printed.splitlines()[0]
    assert "The search does worse than a trivial rule" in printed and "(No Finding) would give 70.0%" in printed
    assert [words for words in ("Accuracy", "Spectral", "Papers' mAP") if words in printed] == []


@pytest.mark.parametrize(("prior", "is_rare"), [(0.1, True), (0.45, False)])
def test_equal_priors_are_mentioned_only_for_rare_labels_and_with_their_cost(prior, is_rare):
    kind, groups = Findings(), np.arange(100)
    truth = kind.numbered(["No Finding"] * 80 + ["a"] * 20, ["a"])
    # The 20 images with the finding and 20 others lie between the prior and 50%.
    answers = answers_of(kind, np.where(groups < 60, 0.05, 0.48)[:, None], None, None, truth, groups)
    metrics = replace(answers, priors=(prior,)).metrics() | {"label_kind": kind.name, "split": "test"}
    text = " ".join(summary_lines(metrics | {"protocols": {"against_each_other": {"model": {}}}}))
    assert ("Rare findings" in text) == is_rare
    assert ("The mean specificity is then 75% in place of 100%" in text) == is_rare


def test_the_contents_follow_a_section_that_is_added_later():
    page = with_contents("<body><h1>T</h1><h2>One, two</h2><!-- more --><h2>End</h2>")
    page = with_contents(page.replace("<!-- more -->", "<h2>Masks</h2>"))
    assert page.count("<nav") == 1 and page.count("<a ") == 3
    assert '<a href="#masks">Masks</a>' in page and '<h2 id="masks">Masks</h2>' in page
