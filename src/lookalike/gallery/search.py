"""Searching a gallery by an image, a region of an image, or one of the gallery's own cases."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
from lancedb.expr import Expr
from PIL import Image

from lookalike.data.split_file import split_samples
from lookalike.data.views import Box
from lookalike.errors import LookalikeError, Message, message_of, some_of, without_names
from lookalike.explain import Attribution, Refiner, attribution_of, raw_attributions
from lookalike.gallery.edited import EditedGallery
from lookalike.gallery.filters import Filters, groups_named
from lookalike.gallery.finder import MOST_FILTERS, Finder, Nearest
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.nearest import probes_for
from lookalike.gallery.refinement import Refinement
from lookalike.gallery.stale import renew_if_stale
from lookalike.gallery.store import GalleryCase
from lookalike.inference.description import Subspaces
from lookalike.inference.encoded import Encoded, Parts
from lookalike.inference.encoder import Encoder
from lookalike.io.pictures import Picture
from lookalike.prediction.answer import ANY_LEVEL, Answer, Answering, direction_of
from lookalike.prediction.frames import frames_against_vote
from lookalike.prediction.predictor import Familiarity
from lookalike.storage.run_folder import RunFolder

# --- Which images of a found case a match rests on.

_MOST_NAMED = 5


def best_images(
    case: Path, parts: Parts, query: np.ndarray, subspaces: Subspaces, is_one_image: bool
) -> list[dict[str, Any]]:
    """`query` is the vector that was searched by. One image asks for its like, and a case for the largest share."""
    shares, squares = subspaces.sums(parts.vectors * query), subspaces.sums(parts.vectors**2)
    similarities = (shares * np.sqrt(np.array(subspaces.weights) / np.maximum(squares, 1e-24))).sum(axis=1)
    ranks = np.where(squares.any(axis=1), similarities if is_one_image else shares.sum(axis=1), -np.inf)
    return [
        parts.described(case, number)
        | {"share": float(shares[number].sum()), "similarity": float(similarities[number])}
        for number in np.argsort(-ranks, kind="stable")[:_MOST_NAMED].tolist()
        if ranks[number] > -np.inf
    ]


# --- Searching a gallery by an image, a region of one, or one of its own cases.

REGIONS_NEED_ONE_IMAGE = "A box or a finding chooses regions of one image. Search by that image."
_MOST_CLASSES = 10
_LEARNED = "The model learned from this very image and its label, so the answer is surer than for a new one."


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
    """That of the differential, which `each_class` and `per_class` need."""
    per_class: int = 0
    """Also predict, and find that many cases of each class in the differential, whatever the filters."""
    refinement: Refinement = field(default_factory=Refinement)


@dataclass(frozen=True)
class Result:
    neighbours: list[tuple[GalleryCase, float]]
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
    """With `each_class`, what the probabilities rest on. With `per_class`, why there is no answer."""
    found_for: list[str]
    """With `each_class`, the class for which each neighbour was found."""
    best_images: dict[str, list[dict[str, Any]]]
    """By id, for each neighbour that has many images."""
    answer: Answer | None = None
    by_class: dict[str, list[tuple[GalleryCase, float]]] = field(default_factory=dict)
    """With `per_class`, from the likeliest class."""
    caveat: str = ""
    """For a query of many frames, names the frames that contradict the vote, which is then left out."""

    def probability(self, place: int) -> float | None:
        return self.probabilities[self.found_for[place]] if self.found_for else None


class Searcher:
    def __init__(self, run: RunFolder, encoder: Encoder, predictor: Answering) -> None:
        run.require_model()
        renew_if_stale(run, encoder)
        self.run, self.predictor, self.kind = run, predictor, encoder.description.label_kind
        self.encoder, self.gallery = encoder, EditedGallery(run, encoder.identity)
        self.filters, self._memo = Filters(self.gallery, self.kind), Memo()

    def case(self, case_id: str) -> GalleryCase:
        return self._finder().cases([case_id])[0]

    def search(
        self,
        query: Picture | GalleryCase,
        options: SearchOptions,
        without: Sequence[GalleryCase] = (),
        encoded: Encoded | None = None,
    ) -> Result:
        """Find the nearest cases, leaving out `without` and a stored query with their groups.

        Give `encoded` if the query has been embedded already. Otherwise the picture is taken to be the whole query.
        """
        if options.k < 1:
            raise LookalikeError(Message(f"k must be 1 or more, not {options.k}."))
        finder, subspaces = self._finder(), self.encoder.subspaces
        if options.per_class:
            finder.hold(subspaces.dim)
        encoded, vector = self._embedded(query, options, encoded)
        # The stored vectors keep the model's weights, so the query makes the whole change.
        scales = self.scales(options)
        vector = vector * scales
        vector = scales * (refine(vector)(vector) if (refine := self.refiner(options)) else vector)

        own = []
        if options.exclude_own_group:
            own = self.gallery.cases_with("digest", [query.digest]) or self.gallery.cases_holding(Path(query.path))
        stored = [query] if isinstance(query, GalleryCase) else []
        excluded = [("group", group) for group in self.groups_named(options.exclude_group)]
        excluded += [pair for case in (*without, *own, *stored) for pair in (("id", case.id), ("group", case.group))]
        excluded += [("digest", case.digest) for case in stored] + options.refinement.unwanted
        find = partial(self._neighbours, finder.near(vector, excluded), finder.count, self.gallery.state)

        neighbours = find(options)
        voters = [case for case, _ in neighbours if case.label]
        if neighbours and not voters and any(self.filters.values("label")):
            voters = [case for case, _ in find(options, of_class="")]
        answer, notes = self._answer(encoded, query.digest, options)
        shown = answer.differential[0][:_MOST_CLASSES] if answer else []
        by_class, probabilities, found_for = {}, {}, []
        if options.per_class:
            unfiltered = replace(options, k=options.per_class, where=())
            by_class = {name: find(unfiltered, name) for name in shown}
        if answer and options.each_class:
            probabilities = {name: float(answer.probabilities[0, answer.classes.index(name)]) for name in shown}
            each = {name: find(options, name) for name in shown}
            neighbours, found_for = [one for own in each.values() for one in own], [n for n in each for _ in each[n]]
            notes = list(answer.notes)
            if lacking := [name for name in shown if not each[name]]:
                notes.append(f"These classes cannot be ruled out, but no case of theirs was found: {some_of(lacking)}.")
        familiarity = Familiarity.read(self.gallery.folder)
        unfamiliar = bool(familiarity and familiarity.is_unfamiliar(encoded.appearances)[0])
        votes = self.kind.votes([case.label for case in voters])
        if caveat := self._caveat(encoded, answer, votes[0][0]) if votes else "":
            votes = []
        paths = {case.id: Path(case.path) for case, _ in chain(neighbours, *by_class.values()) if case.images}
        best = {
            one: best_images(paths[one], parts, vector, subspaces, encoded.image_count(0) == 1)
            for one, parts in self.gallery.parts(list(paths)).items()
        }
        is_in_gallery = bool(own or stored)
        return Result(
            neighbours,
            votes,
            unfamiliar,
            probabilities,
            is_in_gallery,
            notes,
            found_for,
            best,
            answer,
            by_class,
            caveat,
        )

    def query_attribution(self, reduced: Image.Image, size: tuple[int, int], options: SearchOptions) -> Attribution:
        """The query as `search` used it, so that an explanation adds up to the similarity that was shown."""
        focused = self._focused(attribution_of(self.encoder, reduced), size, options)
        return focused.weighted(self.weights(options)).refined(self.refiner(options))

    def refiner(self, options: SearchOptions) -> Refiner | None:
        if not options.refinement:
            return None
        return partial(options.refinement.shift, scales=self.scales(options), finder=self._finder())

    def weights(self, options: SearchOptions) -> list[float]:
        return self.encoder.subspaces.shares(options.weights, options.appearance)

    def scales(self, options: SearchOptions) -> np.ndarray:
        """(D,): they bring a stored vector to the subspaces' shares that were asked for."""
        return np.sqrt(self.encoder.subspaces.scales(self.weights(options)))

    def groups_named(self, name: str | None) -> list[str]:
        return sorted(groups_named(name, set(self.filters.values("group")))) if name else []

    def _finder(self) -> Finder:
        return self._memo.get("finder", self.gallery.version, partial(Finder, self.gallery))

    def _embedded(
        self, query: Picture | GalleryCase, options: SearchOptions, encoded: Encoded | None
    ) -> tuple[Encoded, np.ndarray]:
        """Return the embedding of the whole query, and the vector of the regions to search by."""
        if isinstance(query, GalleryCase):
            encoded = self.gallery.contents([query.id])[0]
        if not (options.box or options.finding):
            encoded = encoded or self.encoder.encode_images([cast(Picture, query).reduced])
            return encoded, encoded.vectors[0]
        if isinstance(query, GalleryCase) or (encoded and encoded.image_count(0) > 1):
            raise LookalikeError(Message(REGIONS_NEED_ONE_IMAGE))
        outputs, weights = self.encoder.run([query.reduced], positions=True), self.encoder.subspaces.weights
        whole = raw_attributions(self.encoder, [query.reduced], outputs)[0].weighted(weights)
        vector = self._focused(whole, query.size, options).weighted(weights).vector
        return encoded or self.encoder.encode_outputs(outputs), vector

    def _focused(self, attribution: Attribution, size: tuple[int, int], options: SearchOptions) -> Attribution:
        if options.finding:
            attribution = attribution.speaking_for(direction_of(options.finding, self.encoder, self.predictor))
        return attribution.within(_as_fractions(options.box, size)) if options.box else attribution

    def _answer(self, encoded: Encoded, digest: str, options: SearchOptions) -> tuple[Answer | None, list[str]]:
        """Or why there is none. Only `each_class` cannot do without."""
        can_answer = options.per_class and self.encoder.description.classes
        if options.level is None or not (options.each_class or can_answer):
            return None, []
        try:
            answer = self.predictor.answer(encoded, options.level)
        except LookalikeError as error:
            if options.each_class:
                raise
            return None, [without_names(message_of(error))]
        return replace(answer, notes=[_LEARNED] * (digest in self._learned) + answer.notes), []

    def _caveat(self, encoded: Encoded, answer: Answer | None, vote: str) -> str:
        """Name the frames of the query that show another class than the neighbours' vote."""
        model = self.encoder.description
        if encoded.image_count(0) > 1 and model.classes and not model.cases.whole:
            with suppress(LookalikeError):  # A model that cannot predict can still search.
                frames = (answer or self.predictor.answer(encoded, ANY_LEVEL)).frames
                return frames_against_vote(frames[0], vote) if frames and frames[0] else ""
        return ""

    @cached_property
    def _learned(self) -> set[str]:
        return {one.digest for one in split_samples(self.run.split) if one.split == "train"}

    def _filter(self, state: Hashable, where: Sequence[str], of_class: str | None) -> Expr | None:
        """The class "" is any label. Kept, since one that names thousands of edited cases is slow to make and apply."""

        def made(where: tuple[str, ...], of_class: str | None) -> Expr | None:
            term = self.filters.expression(where)
            if of_class is None:
                return term
            labels = [one for one in self.filters.values("label") if one]
            only = self.gallery.among("label", [one for one in labels if of_class in ("", *self.kind.parts(one))])
            return only if term is None else term & only

        return self._memo.get("filters", state, lambda: lru_cache(MOST_FILTERS)(made))(tuple(where), of_class)

    def _neighbours(
        self, nearest: Nearest, cases: int, state: Hashable, options: SearchOptions, of_class: str | None = None
    ) -> list[tuple[GalleryCase, float]]:
        # The index's probes are set for plain queries, and under a filter it misses half of the nearest cases.
        reweighs = options.weights and self.encoder.subspaces.trained > 1
        moves = options.box or options.finding or options.refinement or reweighs
        exact = options.exact or bool(options.where or moves or of_class is not None)
        where = self._filter(state, options.where, of_class)
        probes = None if exact else probes_for(self.gallery, self.weights(options)[-1])
        wanted = count = min(options.k, cases)
        while count:
            found = nearest(count, where, probes)
            if not options.one_per_group:
                return found
            firsts: dict[object, tuple[GalleryCase, float]] = {}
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
