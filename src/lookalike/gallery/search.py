"""Searching a gallery by an image, a region of an image, or one of the gallery's own cases."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from lancedb.expr import Expr

from lookalike.data.split_file import iter_split_cases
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
from lookalike.prediction.familiarity import Familiarity
from lookalike.prediction.frames import frames_against_vote
from lookalike.storage.run_folder import RunFolder

_MOST_NAMED = 5


REGIONS_NEED_ONE_IMAGE = "A box, a mask or a finding chooses regions of one image, so the query must be a single image."
_MOST_CLASSES = 10
_TRAINING_IMAGE_NOTE = (
    "The model was trained on this very image, so it is more confident than it would be on a new image."
)


_NO_QUERY_MASK = "A query's mask is empty, so its whole image was searched with."
_NO_GALLERY_MASK = "Some results have no mask or an empty one, so their whole images were compared."
# The cases that are compared by their masks: this many more than were asked for, or so many for each case of a class.
_MORE_CANDIDATES, _CANDIDATES_FOR_A_CLASS = 40, 3

MaskOf = Callable[[Picture], np.ndarray | None]
"""A function that returns a boolean mask (H, W) of a whole picture, at any size, or None if the picture has none."""


class GalleryMasks(Protocol):
    """The masks of a gallery's cases."""

    def mask_of(self, picture: Picture) -> np.ndarray | None: ...

    def vectors(self, cases: Sequence[GalleryCase]) -> dict[str, np.ndarray]:
        """Return by id the vector of what lies under each case's mask. Cases without a mask are left out."""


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
    mask: MaskOf | None = None
    """Gives the region of a query to search by."""
    gallery_masks: GalleryMasks | None = None
    """If given, the nearest cases are ranked again by what lies under their masks. With `exact`, all cases are."""
    exact: bool = False
    exclude_own_group: bool = False
    include_own_group: bool = False
    """Whether a query that is given as a gallery case may find the other cases of its group, such as its slide."""
    each_class: bool = False
    level: float | None = None
    """The coverage level of the differential, such as 0.9, which `each_class` and `per_class` need."""
    per_class: int = 0
    """If above 0, also predict, and find this many cases of each class in the differential.

    These cases pass every filter but those on the label.
    """
    refinement: Refinement = field(default_factory=Refinement)

    @property
    def has_region(self) -> bool:
        """Whether only some regions of the query are searched by."""
        return bool(self.box or self.finding or self.mask)


@dataclass(frozen=True)
class Result:
    """The result of a search by one query."""

    neighbours: list[tuple[GalleryCase, float]]
    votes: list[tuple[str, float]]
    """Each label's share among the labelled neighbours, with the winning label first.

    If no neighbour has a label, the nearest labelled cases vote instead. A case votes for each of its findings, and a
    tie goes to the label of the nearest case.
    """
    unfamiliar: bool
    probabilities: dict[str, float]
    """The predicted probability of each class in the differential. It is filled only with `each_class`."""
    is_in_gallery: bool
    """Whether the query was recognised as one of the gallery's cases, and so was left out with its group."""
    notes: list[str]
    """With `each_class`, notes on the limits of the prediction. With `per_class`, the reason if prediction failed."""
    found_for: list[str]
    """The class for which each neighbour was retrieved. It is filled only with `each_class`."""
    best_images: dict[str, list[dict[str, Any]]]
    """For each neighbour that is a case of many images, by id, the images that best match the query."""
    answer: Answer | None = None
    by_class: dict[str, list[tuple[GalleryCase, float]]] = field(default_factory=dict)
    """With `per_class`, the nearest cases of each class in the differential, with the likeliest class first."""
    caveat: str = ""
    """A note that names the query's frames that contradict the neighbours' vote. If it is set, `votes` is empty."""
    has_own_group: bool = False
    """Whether the query is a gallery case whose own group was searched too."""

    def matching_image(self, case: GalleryCase) -> Path:
        """Return the path of a neighbour or, if it has many images, of the image that matches best."""
        return Path(best[0]["path"] if (best := self.best_images.get(case.id)) else case.path)

    def probability(self, place: int) -> float | None:
        return self.probabilities[self.found_for[place]] if self.found_for else None


class _Query(NamedTuple):
    digest: str
    encoded: Encoded
    vector: np.ndarray
    """The vector to search by, after any choice of regions, weights and refinement."""
    unfamiliar: bool
    is_in_gallery: bool


class Searcher:
    """Searches one run's gallery with that run's model."""

    def __init__(self, run: RunFolder, encoder: Encoder, predictor: Answering) -> None:
        run.require_model()
        renew_if_stale(run, encoder)
        self.run, self.predictor, self.kind = run, predictor, encoder.description.label_kind
        self.encoder, self.gallery = encoder, EditedGallery(run, encoder.identity)
        self.gallery.warn_during_removal()
        self.filters, self._memo = Filters(self.gallery, self.kind), Memo()

    def case(self, case_id: str) -> GalleryCase:
        return self._finder().cases([case_id])[0]

    def search(
        self,
        query: Picture | GalleryCase,
        options: SearchOptions,
        without: Sequence[GalleryCase] = (),
        encoded: Encoded | None = None,
        query_case: GalleryCase | None = None,
    ) -> Result:
        """Find the gallery's cases that are nearest to the query.

        The cases in `without` are left out with their groups, and so is the query if it is a gallery case. Pass
        `encoded` if the query has been embedded already. Otherwise the picture is embedded as a single image. Pass
        `query_case` if the picture was read from that gallery case.
        """
        return self.search_each([query], options, without, encoded, query_case)[0]

    def search_each(
        self,
        queries: Sequence[Picture | GalleryCase],
        options: SearchOptions,
        without: Sequence[GalleryCase] = (),
        encoded: Encoded | None = None,
        query_case: GalleryCase | None = None,
    ) -> list[Result]:
        """Search as `search` does for each of a batch of queries, for which `encoded` may have a row each.

        The gallery's state is read once, and its vectors are compared with all the queries in one pass.
        """
        if options.k < 1:
            raise LookalikeError(Message(f"k must be 1 or more, not {options.k}."))
        finder, scales, refine = self._finder(), self.scales(options), self.refiner(options)
        if options.per_class:
            finder.hold(self.encoder.subspaces.dim)
        embedded = [
            self._embedded(query, options, encoded and encoded[row : row + 1]) for row, query in enumerate(queries)
        ]
        # The stored vectors have the model's default subspace weights, so the query is scaled for both sides.
        scaled = (vector * scales for _, vector, _ in embedded)
        vectors = scales * np.stack([refine(vector)(vector) if refine else vector for vector in scaled])

        own_cases = self._own_cases(queries) if options.exclude_own_group else [[] for _ in queries]
        unwanted = [("group", group) for group in self.groups_named(options.exclude_group)]
        unwanted += options.refinement.unwanted
        exclusions, keeps_group = [], []
        for query, cases in zip(queries, own_cases, strict=True):
            stored = [query] if isinstance(query, GalleryCase) else [query_case] if query_case else []
            keeps_group.append(any(self._may_find_own_group(case, options) for case in stored))
            grouped = (*without, *cases, *([] if keeps_group[-1] else stored))
            cases += stored
            named = [("id", case.id) for case in (*without, *cases)] + [("group", case.group) for case in grouped]
            exclusions.append([*unwanted, *named, *(("digest", case.digest) for case in stored)])

        state, probes = self.gallery.state, probes_for(self.gallery, self.weights(options)[-1])
        familiarity, results = Familiarity.read(self.gallery.folder), []
        for row, nearest in enumerate(finder.near(vectors, exclusions)):
            query_encoded, _, notes = embedded[row]
            find = partial(self._neighbours, nearest, vectors[row], finder.count, state, probes)
            unfamiliar = bool(familiarity and familiarity.is_unfamiliar(query_encoded.appearances)[0])
            facts = _Query(queries[row].digest, query_encoded, vectors[row], unfamiliar, bool(own_cases[row]))
            result = self._result(facts, find, options)
            if options.gallery_masks and (cases := [case for case, _ in result.neighbours]):
                notes += [_NO_GALLERY_MASK] * (len(options.gallery_masks.vectors(cases)) < len(cases))
            results.append(replace(result, has_own_group=keeps_group[row], notes=notes + result.notes))
        return results

    def _may_find_own_group(self, case: GalleryCase, options: SearchOptions) -> bool:
        """Return whether to search a case's own group. In a gallery of one slide or video, there is no other."""
        if options.exclude_own_group or not case.group:
            return False
        return options.include_own_group or self.filters.values("group") == [case.group]

    def _own_cases(self, queries: Sequence[Picture | GalleryCase]) -> list[list[GalleryCase]]:
        """Return for each query the gallery's cases that have its content, or else those that hold its file."""
        alike = self.gallery.cases_with("digest", [query.digest for query in queries])
        return [
            [case for case in alike if case.digest == query.digest] or self.gallery.cases_holding(Path(query.path))
            for query in queries
        ]

    def _result(
        self, query: _Query, find: Callable[..., list[tuple[GalleryCase, float]]], options: SearchOptions
    ) -> Result:
        encoded, vector, subspaces = query.encoded, query.vector, self.encoder.subspaces
        neighbours = find(options)
        voters = [case for case, _ in neighbours if case.label]
        if neighbours and not voters and any(self.filters.values("label")):
            voters = [case for case, _ in find(options, of_class="")]
        answer, notes = self._prediction(encoded, query.digest, options)
        shown = answer.differential[0][:_MOST_CLASSES] if answer else []
        by_class, probabilities, found_for = {}, {}, []
        if options.per_class:
            where = [condition for condition in options.where if self.filters.parsed(condition)[0] != "label"]
            by_class = {name: find(replace(options, k=options.per_class, where=where), name) for name in shown}
        if answer and options.each_class:
            probabilities = {name: float(answer.probabilities[0, answer.classes.index(name)]) for name in shown}
            of_each_class = {name: find(options, name) for name in shown}
            neighbours = list(chain.from_iterable(of_each_class.values()))
            found_for = [name for name in of_each_class for _ in of_each_class[name]]
            notes = list(answer.notes)
            if lacking := [name for name in shown if not of_each_class[name]]:
                notes.append(
                    f"These classes cannot be ruled out, but the search found no case of them: {some_of(lacking)}."
                )
        votes = self.kind.votes([case.label for case in voters])
        if caveat := self._caveat(encoded, answer, votes[0][0]) if votes else "":
            votes = []
        paths = {case.id: Path(case.path) for case, _ in chain(neighbours, *by_class.values()) if case.images}
        best = {
            case_id: _best_images(paths[case_id], parts, vector, subspaces, encoded.image_count(0) == 1)
            for case_id, parts in self.gallery.parts(list(paths)).items()
        }
        return Result(
            neighbours,
            votes,
            query.unfamiliar,
            probabilities,
            query.is_in_gallery,
            notes,
            found_for,
            best,
            answer,
            by_class,
            caveat,
        )

    def query_attribution(self, picture: Picture, options: SearchOptions) -> Attribution:
        """Return the query's attribution with the same region, weights and refinement that `search` applied.

        An explanation that is made from it therefore adds up to the similarity that the search showed.
        """
        focused = self._focused(attribution_of(self.encoder, picture.reduced), picture, options)[0]
        return focused.weighted(self.weights(options)).refined(self.refiner(options))

    def refiner(self, options: SearchOptions) -> Refiner | None:
        if not options.refinement:
            return None
        return partial(options.refinement.shift, scales=self.scales(options), finder=self._finder())

    def weights(self, options: SearchOptions) -> list[float]:
        return self.encoder.subspaces.shares(options.weights, options.appearance)

    def scales(self, options: SearchOptions) -> np.ndarray:
        """Return the factors (D,) that rescale a stored vector to the subspace weights that the options ask for."""
        return np.sqrt(self.encoder.subspaces.scales(self.weights(options)))

    def groups_named(self, name: str | None) -> list[str]:
        return sorted(groups_named(name, set(self.filters.values("group")))) if name else []

    def _finder(self) -> Finder:
        return self._memo.get("finder", self.gallery.version, partial(Finder, self.gallery))

    def _embedded(
        self, query: Picture | GalleryCase, options: SearchOptions, encoded: Encoded | None
    ) -> tuple[Encoded, np.ndarray, list[str]]:
        """Return the embedding of the whole query, the vector of the regions to search by, and any notes on those."""
        if isinstance(query, GalleryCase):
            encoded = self.gallery.contents([query.id])[0]
        if not options.has_region:
            encoded = encoded or self.encoder.encode_images([cast(Picture, query).reduced])
            return encoded, encoded.vectors[0], []
        if isinstance(query, GalleryCase) or (encoded and encoded.image_count(0) > 1):
            raise LookalikeError(Message(REGIONS_NEED_ONE_IMAGE))
        outputs, weights = self.encoder.run([query.reduced], positions=True), self.encoder.subspaces.weights
        whole = raw_attributions(self.encoder, [query.reduced], outputs)[0].weighted(weights)
        focused, notes = self._focused(whole, query, options)
        return encoded or self.encoder.encode_outputs(outputs), focused.weighted(weights).vector, notes

    def _focused(
        self, attribution: Attribution, picture: Picture, options: SearchOptions
    ) -> tuple[Attribution, list[str]]:
        if options.mask and (options.box or options.finding):
            raise LookalikeError(Message("Search by a mask alone, without a box or a finding."))
        if options.mask:
            masked = attribution.within_mask(options.mask(picture))
            return masked or attribution, [_NO_QUERY_MASK] * (masked is None)
        if options.finding:
            attribution = attribution.weighted_by_evidence(direction_of(options.finding, self.encoder, self.predictor))
        return attribution.within(_as_fractions(options.box, picture.size)) if options.box else attribution, []

    def _prediction(self, encoded: Encoded, digest: str, options: SearchOptions) -> tuple[Answer | None, list[str]]:
        """Return the query's prediction if the options ask for one, and a note with the reason if it failed.

        With `each_class` a failure raises its error instead, since that search depends on the prediction.
        """
        if options.each_class and not self.kind.predicts_classes:
            raise LookalikeError(Message("This model predicts a number, so it has no classes. Leave out --each-class."))
        can_answer = options.per_class and self.encoder.description.classes
        if options.level is None or not (options.each_class or can_answer):
            return None, []
        try:
            answer = self.predictor.answer(encoded, options.level)
        except LookalikeError as error:
            if options.each_class:
                raise
            return None, [without_names(message_of(error))]
        return replace(answer, notes=[_TRAINING_IMAGE_NOTE] * (digest in self._training_digests) + answer.notes), []

    def _caveat(self, encoded: Encoded, answer: Answer | None, vote: str) -> str:
        """Return a note that names the query's frames that show a class other than the neighbours' vote, if any do."""
        model = self.encoder.description
        if encoded.image_count(0) > 1 and model.classes and not model.cases.whole:
            with suppress(LookalikeError):  # A model that cannot predict can still search.
                answer = answer or self.predictor.answer(encoded, ANY_LEVEL)
                if answer.frames and answer.frames[0]:
                    return frames_against_vote(answer.frames[0], vote, (answer.predicted[0] or "").split("|"))
        return ""

    @cached_property
    def _training_digests(self) -> set[str]:
        return {case.digest for case in iter_split_cases(self.run.split) if case.split == "train"}

    def _filter(self, state: Hashable, where: Sequence[str], of_class: str | None) -> Expr | None:
        """Return the filter for the `where` conditions, narrowed to the cases of `of_class` if that is given.

        An empty `of_class` means any labelled case. Filters are cached, since one that names thousands of edited cases
        is slow to build and to apply.
        """

        def made(where: tuple[str, ...], of_class: str | None) -> Expr | None:
            term = self.filters.expression(where)
            if of_class is None:
                return term
            labels = [label for label in self.filters.values("label") if label]
            only = self.gallery.among("label", [label for label in labels if of_class in ("", *self.kind.parts(label))])
            return only if term is None else term & only

        return self._memo.get("filters", state, lambda: lru_cache(MOST_FILTERS)(made))(tuple(where), of_class)

    def _neighbours(
        self,
        nearest: Nearest,
        vector: np.ndarray,
        cases: int,
        state: Hashable,
        probes: int | None,
        options: SearchOptions,
        of_class: str | None = None,
    ) -> list[tuple[GalleryCase, float]]:
        # The index's probes are calibrated for plain queries, and with a filter the index misses half of the nearest
        # cases. So every other kind of search is exact.
        reweighs = options.weights and self.encoder.subspaces.trained > 1
        moves = options.has_region or options.gallery_masks or options.refinement or reweighs
        exact = options.exact or bool(options.where or moves or of_class is not None)
        where = self._filter(state, options.where, of_class)
        wanted = count = min(options.k, cases)
        while count:
            if options.gallery_masks:
                enough = count + _MORE_CANDIDATES if of_class is None else count * _CANDIDATES_FOR_A_CLASS
                candidates = nearest(cases if options.exact else min(enough, cases), where, None)
                masked = options.gallery_masks.vectors([case for case, _ in candidates])
                scored = [
                    (case, float(masked[case.id] @ vector) if case.id in masked else whole)
                    for case, whole in candidates
                ]
                neighbours = sorted(scored, key=lambda pair: -pair[1])[:count]
            else:
                neighbours = nearest(count, where, None if exact else probes)
            if not options.one_per_group:
                return neighbours
            firsts: dict[object, tuple[GalleryCase, float]] = {}
            for case, similarity in neighbours:
                firsts.setdefault(case.group or (case.id,), (case, similarity))
            if len(firsts) >= wanted or len(neighbours) < count:
                return list(firsts.values())[:wanted]
            count *= 4
        return []


def _best_images(
    case: Path, parts: Parts, query: np.ndarray, subspaces: Subspaces, is_one_image: bool
) -> list[dict[str, Any]]:
    """Describe the images of a many-image case that best match the query vector, the best first.

    If the query is one image, the case's images are ranked by their similarity to it. If the query is a case of many
    images, they are ranked by their contribution to the similarity of the two cases. Sections are left out, because a
    user cannot look them up in the files.
    """
    shares, squares = subspaces.sums(parts.vectors * query), subspaces.sums(parts.vectors**2)
    similarities = (shares * np.sqrt(np.array(subspaces.weights) / np.maximum(squares, 1e-24))).sum(axis=1)
    ranks = np.where(
        squares.any(axis=1) & ~parts.are_sections, similarities if is_one_image else shares.sum(axis=1), -np.inf
    )
    return [
        parts.described(case, number)
        | {"share": float(shares[number].sum()), "similarity": float(similarities[number])}
        for number in np.argsort(-ranks, kind="stable")[:_MOST_NAMED].tolist()
        if ranks[number] > -np.inf
    ]


def _as_fractions(box: Sequence[float], size: tuple[int, int]) -> Box:
    if len(box) != 4 or not (0 <= box[0] < box[2] and 0 <= box[1] < box[3]):
        raise LookalikeError(
            Message("A box is left, top, right, bottom: in pixels from the top left corner, or as fractions up to 1.")
        )
    width, height = size if max(box) > 1 else (1, 1)
    return box[0] / width, box[1] / height, box[2] / width, box[3] / height
