"""Searching a gallery by an image, or a region of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from lancedb.expr import Expr, col
from PIL import Image

from lookalike.data.images.pictures import Picture
from lookalike.data.views import Box
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.explain.spread import Spread, spread_of
from lookalike.gallery.best_images import best_images
from lookalike.gallery.case import Case
from lookalike.gallery.evidence import Answering, direction_of
from lookalike.gallery.familiarity import Familiarity
from lookalike.gallery.filters import Filters, groups_named
from lookalike.gallery.nearest import nearest_cases, probes_for
from lookalike.gallery.store import Gallery
from lookalike.models.encoded import Encoded
from lookalike.models.encoder import Encoder
from lookalike.storage.run_folder import RunFolder

_MOST_CLASSES = 10


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    k: int = 10
    where: Sequence[str] = ()
    exclude_group: str | None = None
    one_per_group: bool = False
    weights: Sequence[float] | None = None
    appearance: float | None = None
    box: Sequence[float] | None = None
    finding: str | None = None
    exact: bool = False
    exclude_own_group: bool = False
    each_class: bool = False
    level: float | None = None
    """That of the differential, which `each_class` needs."""


@dataclass(frozen=True)
class Result:
    neighbours: list[tuple[Case, float]]
    votes: list[tuple[str, float]]
    """Each label's share of the labelled neighbours or, if there is none, of the nearest labelled cases.

    A case votes for each of its findings. The winner comes first, and a tie goes to the nearest case's label.
    """
    unfamiliar: bool
    probabilities: dict[str, float]
    """With `each_class`, those of the differential's classes."""
    is_in_gallery: bool
    """With `exclude_own_group`, whether there was a case to leave out."""
    notes: list[str]
    """With `each_class`, what the probabilities rest on."""
    found_for: list[str]
    """With `each_class`, the class for which each neighbour was found."""
    best_images: dict[str, list[dict[str, Any]]]
    """By id, for each neighbour that has many images."""

    def probability(self, place: int) -> float | None:
        return self.probabilities[self.found_for[place]] if self.found_for else None


class Searcher:
    def __init__(self, run: RunFolder, encoder: Encoder, predictor: Answering) -> None:
        run.require_model()
        self.run, self.predictor, self.kind = run, predictor, encoder.network.description.label_kind
        self.encoder, self.gallery = encoder, Gallery(run.gallery, encoder.identity)
        self.filters = Filters(self.gallery, self.kind)

    def search(
        self, query: Picture, options: SearchOptions, without: Sequence[Case] = (), of_case: Encoded | None = None
    ) -> Result:
        """`without` are cases to leave out, with their groups. A query of many images comes encoded."""
        reduced, size = query.reduced, query.size
        if options.k < 1:
            raise LookalikeError(f"k must be 1 or more, not {options.k}.")
        is_one_image = of_case is None or (of_case.parts is not None and len(of_case.parts[0].images) == 1)
        if (options.box or options.finding) and not is_one_image:
            raise LookalikeError(Message("A box or a finding chooses regions of one image. Search by that image."))
        features, weights = self.encoder.frozen_features([reduced]), self.weights(options)
        encoded, subspaces = of_case or self.encoder.encode(features), self.encoder.network.subspaces
        if options.box or options.finding:
            spread = self._focused(spread_of(self.encoder, reduced, features), size, options)
            vector = spread.weighted(subspaces.weights).vector
        else:
            vector = encoded.vectors[0]
        # The stored vectors keep the model's weights, so the query makes the whole change.
        vector = vector * subspaces.scales(weights)

        own = self.gallery.cases_with("digest", [query.digest]) if options.exclude_own_group else []
        excluded = [("group", group) for group in self.groups_named(options.exclude_group)]
        excluded += [pair for case in (*without, *own) for pair in (("id", case.id), ("group", case.group))]
        neighbours, probabilities = self._neighbours(vector, options, excluded), {}
        notes: list[str] = []
        voters, found_for = [case for case, _ in neighbours if case.label], []
        if neighbours and not voters and any(self.filters.values("label")):
            voters = [case for case, _ in self._neighbours(vector, options, excluded, col("label") != "")]
        if options.each_class and options.level is not None:
            answer, classes = self.predictor.answer(encoded, options.level), self.encoder.network.description.classes
            shown = answer.differential[0][:_MOST_CLASSES]
            probabilities = {name: float(answer.probabilities[0, classes.index(name)]) for name in shown}
            each = {name: self._neighbours(vector, options, excluded, self._cases_of(name)) for name in shown}
            neighbours, found_for = [one for own in each.values() for one in own], [n for n in each for _ in each[n]]
            notes = list(answer.notes)
            if lacking := [name for name in shown if not each[name]]:
                notes.append(f"These classes cannot be ruled out, but no case of theirs was found: {some_of(lacking)}.")
        familiarity = Familiarity.read(self.gallery.folder)
        unfamiliar = bool(familiarity and familiarity.is_unfamiliar(encoded.appearances)[0])
        votes = self.kind.votes([case.label for case in voters])
        parts = self.gallery.parts([case.id for case, _ in neighbours if case.images])
        best = {
            case.id: best_images(Path(case.path), parts[case.id], vector, subspaces, is_one_image)
            for case, _ in neighbours
            if case.id in parts
        }
        return Result(neighbours, votes, unfamiliar, probabilities, bool(own), notes, found_for, best)

    def query_spread(self, reduced: Image.Image, size: tuple[int, int], options: SearchOptions) -> Spread:
        """The query as `search` used it, so that an explanation adds up to the similarity that was shown."""
        return self._focused(spread_of(self.encoder, reduced), size, options).weighted(self.weights(options))

    def weights(self, options: SearchOptions) -> list[float]:
        return self.encoder.network.subspaces.shares(options.weights, options.appearance)

    def groups_named(self, name: str | None) -> list[str]:
        return sorted(groups_named(name, set(self.filters.values("group")))) if name else []

    def _focused(self, spread: Spread, size: tuple[int, int], options: SearchOptions) -> Spread:
        if options.finding:
            spread = spread.speaking_for(direction_of(options.finding, self.encoder, self.predictor))
        return spread.within(_as_fractions(options.box, size)) if options.box else spread

    def _cases_of(self, name: str) -> Expr:
        labels = [label for label in self.filters.values("label") if name in self.kind.parts(label)]
        return col("label").isin(labels or [name])

    def _neighbours(
        self, vector: np.ndarray, options: SearchOptions, excluded: list[tuple[str, str]], only: Expr | None = None
    ) -> list[tuple[Case, float]]:
        # These change the query or thin out the gallery, and the index's recall was not measured for that.
        subspaces = self.encoder.network.subspaces
        reweighs = options.weights and subspaces.trained > 1
        exact = options.exact or bool(options.where or options.box or options.finding or reweighs or only is not None)
        where = self.filters.expression(options.where)
        terms = [col(name) != value for name, value in excluded if value] + ([] if only is None else [only])
        for term in terms:
            where = term if where is None else where & term
        probes = None if exact else probes_for(self.gallery, self.weights(options)[-1])
        wanted = count = min(options.k, len(self.gallery))
        while count:
            found = nearest_cases(self.gallery, vector, count, where, probes)
            if not options.one_per_group:
                return found
            firsts: dict[object, tuple[Case, float]] = {}
            for case, similarity in found:
                firsts.setdefault(case.group or (case.id,), (case, similarity))
            if len(firsts) >= wanted or len(found) < count:
                return list(firsts.values())[:wanted]
            count *= 4
        return []


def _as_fractions(box: Sequence[float], size: tuple[int, int]) -> Box:
    if len(box) != 4 or not (0 <= box[0] < box[2] and 0 <= box[1] < box[3]):
        raise LookalikeError(
            Message("A box is left, top, right, bottom: in pixels from the top left, or as fractions up to 1.")
        )
    width, height = size if max(box) > 1 else (1, 1)
    return box[0] / width, box[1] / height, box[2] / width, box[3] / height
