import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import expit

from lookalike.data.labels import Classes, Findings, Grades
from lookalike.prediction.answer import Frames, number_ranges
from lookalike.prediction.frames import frames_against_vote, frames_showing, predict_case

CLEAN, BLEEDING = [0.002, 0.998], [0.99, 0.01]


def clip(count, usual, *runs):
    probabilities = np.tile(usual, (count, 1))
    for rows, values in runs:
        probabilities[rows] = values
    return probabilities


def predicted(probabilities, classes=("bleeding", "non-bleeding"), kind=None, odd=()):
    unfamiliar, count = np.isin(np.arange(len(probabilities)), odd), len(classes)
    uninformed, thresholds = np.full(count, 1 / count), np.full(count, 0.1)
    return predict_case(probabilities, unfamiliar, uninformed, thresholds, list(classes), kind or Classes())


@pytest.mark.parametrize(("count", "shown"), [(85, 15), (85, 70), (85, 1), (2, 1), (1000, 3), (20_000, 10)])
def test_the_frames_that_bleed_decide_the_clip(count, shown):
    case = predicted(clip(count, CLEAN, (slice(1, 1 + shown), BLEEDING)))
    assert case.probabilities == pytest.approx(BLEEDING)
    assert case.named.tolist() == [True, False] and case.possible[0]
    assert case.shown_in[0].tolist() == list(range(1, 1 + shown))


def test_one_noisy_frame_does_not_flag_a_long_clip_and_scattered_tiles_do():
    case = predicted(clip(1000, CLEAN, (500, [1 - 1e-9, 1e-9])))
    assert case.named.tolist() == [False, True]
    assert predicted(clip(1000, CLEAN, (slice(None, None, 50), BLEEDING))).named.tolist() == [True, False]


@pytest.mark.parametrize(
    ("count", "rows"), [(101, [20]), (300, [10, 11]), (1000, list(range(7, 500, 55))), (5000, [9])]
)
@pytest.mark.parametrize("findings", [False, True])
def test_a_nearly_certain_frame_is_named_and_its_class_is_never_ruled_out(count, rows, findings):
    case = predicted(
        clip(count, CLEAN, (rows, [0.98, 0.02]), (rows[0], [0.998, 0.002])), kind=Findings() if findings else Classes()
    )
    assert case.possible[0] and not case.named[0] and case.shown_in[0].tolist() == rows
    assert not predicted(clip(count, CLEAN, (rows[0], [0.95, 0.05]))).possible[0]


def test_frames_that_contradict_a_vote_are_named():
    assert frames_against_vote(Frames(30, {"clean": list(range(30))}, []), "clean", ["clean"]) == ""
    frames = Frames(30, {"bleeding": [3, 4, 5], "clean": [0, 1, 2]}, [])
    assert "bleeding in 3 of its 30 frames (4-6), counted from 1" in frames_against_vote(frames, "clean", ["bleeding"])
    assert frames_against_vote(frames, "bleeding", ["bleeding"]) == ""
    assert "clean in 3" in frames_against_vote(frames, "bleeding", ["bleeding", "clean"])


def test_two_classes_that_are_both_shown_are_both_named():
    case = predicted(clip(85, CLEAN, (slice(15), BLEEDING)), ("malignant", "benign"))
    assert case.named.all() and case.probabilities == pytest.approx([0.496, 0.504])


@pytest.mark.parametrize("classes", [("tumor", "no_tumor"), ("polyp", "Normal"), ("1", "0"), ("Yes", "No")])
def test_a_class_that_means_nothing_to_see_gives_way(classes):
    assert predicted(clip(85, CLEAN, (slice(15), BLEEDING)), classes).named.tolist() == [True, False]


def test_the_highest_grade_decides_even_if_its_frames_are_torn_between_two():
    kind = Grades(("0", "1", "2", "3"))
    case = predicted(clip(200, [0.97, 0.01, 0.01, 0.01], (slice(6), [0.01, 0.03, 0.49, 0.47])), kind.grades, kind)
    assert case.named.tolist() == [False, False, True, False] and case.possible.all()


def test_each_finding_has_its_own_frames():
    probabilities = clip(200, [0.01] * 3, (slice(5), [0.95, 0.01, 0.01]), (slice(50, 90), [0.01, 0.8, 0.01]))
    case = predicted(probabilities, "abc", Findings())
    assert case.probabilities == pytest.approx([0.95, 0.8, 0.01])
    assert case.named.tolist() == case.possible.tolist() == [True, True, False]


def test_unfamiliar_frames_clear_nothing_and_name_nothing():
    case = predicted(clip(200, CLEAN, (slice(5), BLEEDING)), odd=range(5))
    assert case.possible.all() and list(case.shown_in) == [1]
    assert not predicted(clip(200, CLEAN), odd=range(5)).possible[0]
    assert predicted(clip(200, CLEAN), odd=range(20)).possible.all()
    assert predicted(clip(200, CLEAN), odd=range(101)).unfamiliar


def share_flagged(count, run, correlation, separation=4.65, clips=200, in_differential=False):
    """The model is calibrated, and its errors on neighbouring frames are correlated. 4.65 makes 1% of frames wrong."""
    rng, flagged = np.random.default_rng(0), 0
    for _ in range(clips):
        noise = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=count + 300))[300:]
        shows = np.roll(np.arange(count) < run, rng.integers(count - run + 1))
        bleeding = expit(separation * noise + separation**2 * (shows - 0.5))
        if in_differential:
            flagged += predicted(np.column_stack([bleeding, 1 - bleeding])).possible[0]
        else:
            flagged += len(frames_showing(bleeding)) > 0
    return flagged / clips


@pytest.mark.parametrize("correlation", [0, 0.9, 0.99])
def test_false_alarms_do_not_grow_with_a_clip_and_short_runs_are_found(correlation):
    assert max(share_flagged(count, 0, correlation) for count in (85, 1000, 5000)) < 0.1
    assert share_flagged(85, 15, correlation) > 0.98
    assert share_flagged(1000, 10, correlation) > 0.9


def test_ranges():
    assert number_ranges([0, 1, 2, 7, 9, 10]) == ["0-2", "7", "9-10"] and number_ranges([]) == []
