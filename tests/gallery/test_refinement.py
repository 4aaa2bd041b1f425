"""Searching by a stored case, and steering a search by marked examples."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import lookalike
from lookalike.errors import LookalikeError
from lookalike.explain import attribution_of, explain
from lookalike.gallery import finder, nearest
from lookalike.gallery.refinement import Concept, Refinement
from lookalike.gallery.search import SearchOptions
from lookalike.gallery.store import NoSuchCase
from lookalike.inference.encoder import Encoder
from lookalike.io.pictures import read_picture


@pytest.fixture(params=["in memory", "in the table"])
def model(request, finished_run, monkeypatch):
    if request.param == "in the table":
        monkeypatch.setattr(nearest, "FEWEST_CASES_FOR_AN_INDEX", 0)
        monkeypatch.setattr(finder, "MOST_BYTES_HELD", 0)
    return lookalike.load(finished_run)


@pytest.fixture(scope="module")
def stored(finished_run):
    """The gallery's cases, and their files' embeddings."""
    model = lookalike.load(finished_run)
    cases = sorted(model._searcher.gallery.cases(), key=lambda case: case.path)
    return cases, model.embed(case.path for case in cases)


def test_a_stored_case_is_answered_without_the_network_or_its_group(model, stored, monkeypatch):
    (cases, vectors), searcher = stored, model._searcher
    query, expected = searcher.case(cases[0].id), model.predict(cases[0].path)
    ranked = [cases[row] for row in np.argsort(-vectors @ vectors[0]) if cases[row].group != query.group]
    monkeypatch.delattr(Encoder, "run")
    options = SearchOptions(k=5, per_class=2, level=0.9, where=[f"label!={query.label}"])
    result = searcher.search(query, options)
    assert [case for case, _ in result.neighbours] == [case for case in ranked if case.label != query.label][:5]
    assert result.answer.probabilities == pytest.approx(expected.probabilities, abs=1e-3)
    assert "this very image" in result.answer.notes[0]
    assert [(name, [case for case, _ in own]) for name, own in result.by_class.items()] == [
        (name, [case for case in ranked if case.label == name][:2]) for name in expected.differential[0]
    ]
    with pytest.raises(LookalikeError, match="regions of one image"):
        searcher.search(query, replace(options, box=[0, 0, 1, 1]))
    with pytest.raises(NoSuchCase):
        searcher.search(query, replace(options, refinement=Refinement(["0" * 24])))


def test_a_refined_score_is_the_sum_that_its_explanation_gives(model, stored):
    (cases, vectors), searcher = stored, model._searcher
    ids, picture = [case.id for case in cases], read_picture(Path(cases[0].path), searcher.encoder.views)
    refinement = Refinement(ids[2:4], ids[4:5], [Concept("dark", ids[5:8], -0.4)])
    centred = vectors - vectors.mean(axis=0)
    dark = centred[5:8].sum(axis=0) / np.linalg.norm(centred[5:8].sum(axis=0))
    marks = centred[[0, 2, 3, 4]]
    shift = Ridge(0.3, fit_intercept=False).fit(marks, [2, 2, 2, 0] - marks @ vectors[0]).coef_
    query = vectors[0] + shift - 0.4 * dark
    expected = dict(zip(ids, vectors @ query / np.linalg.norm(query), strict=True))
    del expected[ids[4]]
    found = searcher.search(picture, SearchOptions(k=1000, refinement=refinement)).neighbours
    assert {case.id: score for case, score in found} == pytest.approx(expected, abs=1e-3)

    options = SearchOptions(k=2, refinement=refinement, weights=[1, 3], box=[0, 0, 0.6, 0.7])
    a = searcher.query_attribution(picture, options)
    for case, score in searcher.search(picture, options).neighbours:
        b = attribution_of(searcher.encoder, read_picture(Path(case.path), searcher.encoder.views).reduced)
        why = explain(a, b.weighted(searcher.weights(options)))
        sums = why.map_a.sum() + sum(why.refinements.values()), why.map_b.sum(), why.subspaces.sum(), why.similarity
        assert sums == pytest.approx([score] * 4, abs=1e-4) and list(why.refinements) == ["marks", "dark"]


def test_the_commands_refine_alike(finished_run, stored, tmp_path, command):
    paths = [case.path for case in stored[0]]
    (tmp_path / "dark").mkdir()
    for path in paths[5:8]:
        shutil.copy(path, tmp_path / "dark")
    flags = ["--more-like", paths[2], "--less-like", paths[1], "--concept", tmp_path / "dark", 0.5, "--json"]
    rows = command("search", finished_run, paths[0], "-k", 1000, *flags).json()
    assert {row["path"] for row in rows} == set(paths) - {paths[1], *paths[5:8]}
    why = command("explain", finished_run, paths[0], rows[3]["path"], *flags).json()
    assert why["similarity"] == pytest.approx(rows[3]["similarity"], abs=1e-4) and why["refinements"]["dark"]
    command("search", finished_run, paths[0], "--concept", paths[1], -2).refused("between -1 and 1")
    with pytest.raises(LookalikeError, match="its examples and its strength"):
        lookalike.load(finished_run).search(paths[0], concepts={"dark": paths[:2]})
