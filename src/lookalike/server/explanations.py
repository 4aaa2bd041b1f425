"""Why a query is like a case. Of a case of many images only one is read, since the gallery has all their vectors."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from lookalike.data.cases.contents import Contents
from lookalike.data.images.reader import Size, Source, reading
from lookalike.errors import LookalikeError, Message
from lookalike.explain.attribution import Attribution, attribution_of
from lookalike.explain.explanation import explain, pair_shares
from lookalike.gallery.case import Case
from lookalike.gallery.evidence import evidence_in
from lookalike.gallery.search import REGIONS_NEED_ONE_IMAGE, SearchOptions
from lookalike.server import schemas
from lookalike.server.case_files import CaseFiles, part_of
from lookalike.server.lookup import Lookup
from lookalike.server.uploads import encode_clip

_MATCHES_PER_CELL = 6


@dataclass(frozen=True)
class _Single:
    reduced: Image.Image
    size: Size
    from_preview: bool = False


@dataclass(frozen=True)
class _Many:
    contents: Contents
    vector: np.ndarray
    parts: np.ndarray
    """(P, D). Both have the subspaces' shares that were asked for."""
    from_preview = False


class Explanations:
    def __init__(self, lookup: Lookup, files: CaseFiles) -> None:
        self._lookup, self._files = lookup, files
        self._searcher, self._encoder = lookup.searcher, lookup.searcher.encoder

    def of_image(self, content: bytes, case_id: str, asked: schemas.Why) -> schemas.Explained:
        options = self._lookup.options(asked)
        case = self._side(self._lookup.case(case_id), options)
        if not (clip := encode_clip(self._encoder, content)):
            return self._explained(self._single(content), case, options, asked)
        scales = self._searcher.scales(options)
        query = _Many(clip.contents, clip.encoded.vectors[0] * scales, clip.parts.vectors * scales)
        return self._explained(query, case, options, asked)

    def of_case(self, query_id: str, case_id: str, asked: schemas.Why) -> schemas.Explained:
        options = self._lookup.options(asked)
        query, case = (self._side(self._lookup.case(one), options) for one in (query_id, case_id))
        return self._explained(query, case, options, asked)

    def _explained(
        self, query: _Single | _Many, case: _Single | _Many, options: SearchOptions, asked: schemas.Why
    ) -> schemas.Explained:
        searcher, found, refine = self._searcher, dict[str, object](), self._searcher.refiner(options)
        if isinstance(query, _Single):
            ours = (a := searcher.query_attribution(query.reduced, query.size, options)).vector
        elif options.box or options.finding:
            raise LookalikeError(Message(REGIONS_NEED_ONE_IMAGE))
        else:
            ours = refine(query.vector)(query.vector) if refine else query.vector
        if isinstance(case, _Single):
            b = attribution_of(self._encoder, case.reduced).weighted(searcher.weights(options))
        else:
            found["image"], b = self._image_in(case, ours, asked.number)
            found["parts_b"] = (case.parts @ ours).tolist()
        if isinstance(query, _Many):
            found["query_image"], a = self._image_in(query, b.vector, asked.query_number)
            a = a.refined(refine)
            found["parts_a"] = (a.shift.scale * query.parts @ b.vector).tolist()
        shares, why = pair_shares(a, b), explain(a, b)
        if isinstance(query, _Single) and isinstance(case, _Single):
            with suppress(LookalikeError):  # A model that came without its predictor still explains its matches.
                why = replace(
                    why, findings=evidence_in((query.reduced, case.reduced), self._encoder, searcher.predictor)
                )
        found |= {"matches_a": _best(shares), "matches_b": _best(shares.T)}
        return schemas.Explained(**why.as_json() | found, from_preview=query.from_preview or case.from_preview)

    def _side(self, case: Case, options: SearchOptions) -> _Single | _Many:
        if not (contents := self._files.contents(case)):
            return self._single(*self._files.source(case))
        encoded = self._searcher.gallery.contents([case.id])[0]
        assert encoded.parts is not None
        scales = self._searcher.scales(options)
        return _Many(contents, encoded.vectors[0] * scales, encoded.parts[0].vectors * scales)

    def _single(self, source: Source, from_preview: bool = False) -> _Single:
        picture = self._lookup.picture(source)
        return _Single(picture.reduced, picture.size, from_preview)

    def _image_in(self, case: _Many, other: np.ndarray, number: int | None) -> tuple[int, Attribution]:
        """By default that with the largest share. The case's other images count as what has no place in its map."""
        if number is None:
            number = int(np.where(case.parts.any(axis=1), case.parts @ other, -np.inf).argmax())
        part, views = part_of(case.contents, number), self._encoder.views
        with reading(part.path):
            attribution = attribution_of(self._encoder, views.reduce(part.read(views.settings.window)))
        # An image enters its case with one gain for each subspace, so its stored vector gives their lengths.
        attribution = attribution.weighted(attribution.subspaces.sums(case.parts[number] ** 2).tolist())
        return number, replace(attribution, unplaced=case.vector - attribution.positions.sum(axis=(0, 1)))


def _best(shares: np.ndarray) -> list[list[tuple[int, float]]]:
    order = np.argsort(-shares, axis=1)[:, :_MATCHES_PER_CELL]
    return [
        [(int(cell), float(row[cell])) for cell in cells if row[cell] > 0]
        for row, cells in zip(shares, order, strict=True)
    ]
