"""Searches, predictions and explanations for one query at a time, which is a file's bytes or a case of the gallery.

The server asks these. A stored case is not embedded again, and of its many images only the one that is shown is read.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lookalike.data.cases import CaseFiles, CaseImages, CaseKind, Part, as_case_files, cover_of, open_case, stamp_of
from lookalike.data.joining import as_case_input
from lookalike.errors import LookalikeError, Message
from lookalike.explain import Attribution, attribution_of, explain, pair_shares
from lookalike.gallery.search import REGIONS_NEED_ONE_IMAGE, Result, Searcher, SearchOptions
from lookalike.gallery.store import Gallery, GalleryCase, NoSuchCase
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import EncodedCase
from lookalike.io.archives import file_of
from lookalike.io.pictures import Picture, digest_of, picture_of
from lookalike.io.reader import DICOM_MARK_ENDS, HeldImage, Size, Source, UnreadableImage, is_dicom, reading
from lookalike.prediction.answer import Answer, evidence_in

_MATCHES_PER_CELL = 6
_NOT_IN_GALLERY = "The image is not in the gallery, so no group is left out."
_FROM_PREVIEW = "The case's file is gone or changed, so its regions come from its preview."
# A query and a case, with room for the next. Each may hold a slab of its volume.
_OPEN_CASES = 3


@dataclass(frozen=True)
class _Single:
    reduced: Image.Image
    size: Size
    from_preview: bool = False


@dataclass(frozen=True)
class _Many:
    contents: CaseImages
    vector: np.ndarray
    parts: np.ndarray
    """(P, D). Both have the subspaces' shares that were asked for."""
    from_preview = False


class Queries:
    def __init__(self, searcher: Searcher) -> None:
        self._searcher, self._encoder = searcher, searcher.encoder
        self.files = GalleryFiles(searcher.gallery)

    def search(self, query: bytes | GalleryCase, options: SearchOptions, without: Sequence[GalleryCase] = ()) -> Result:
        """The cases in `without`, and a query that is itself a case, are left out together with their groups."""
        if isinstance(query, bytes):
            picture, encoded = self._read_upload(query)
            result = self._searcher.search(picture, options, without, encoded)
            notes = [_NOT_IN_GALLERY] * (options.exclude_own_group and not result.is_in_gallery)
        elif query.images or not (options.box or options.finding):
            result, notes = self._searcher.search(query, options, without), []
        else:  # The gallery stores no regions, so the case's image is read again.
            source, from_preview = self.files.source(query)
            picture = replace(self._read_picture(source), digest=query.digest)
            result = self._searcher.search(picture, replace(options, exclude_own_group=True), [*without, query])
            notes = [_FROM_PREVIEW] * from_preview
        return replace(result, notes=result.notes + notes)

    def predict(self, content: bytes, level: float) -> Answer:
        picture, encoded = self._read_upload(content)
        return self._searcher.predictor.answer(encoded or self._encoder.encode_images([picture.reduced]), level)

    def explain(
        self,
        asked: bytes | GalleryCase,
        match: GalleryCase,
        options: SearchOptions,
        number: int | None,
        query_number: int | None,
    ) -> dict[str, Any]:
        """Return the explanation's JSON, with the best matches of each cell.

        Where a side has many images, `number` or `query_number` chooses the one to map; by default the best match.
        """
        case, query = self._side(match, options), self._side(asked, options)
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
            found["image"], b = self._image_in(case, ours, number)
            found["parts_b"] = (case.parts @ ours).tolist()
        if isinstance(query, _Many):
            found["query_image"], a = self._image_in(query, b.vector, query_number)
            a = a.refined(refine)
            found["parts_a"] = (a.shift.scale * query.parts @ b.vector).tolist()
        shares, why = pair_shares(a, b), explain(a, b)
        if isinstance(query, _Single) and isinstance(case, _Single):
            with suppress(LookalikeError):  # A model that came without its predictor still explains its matches.
                why = replace(
                    why, findings=evidence_in((query.reduced, case.reduced), self._encoder, searcher.predictor)
                )
        found |= {"matches_a": _best(shares), "matches_b": _best(shares.T)}
        return why.as_json() | found | {"from_preview": query.from_preview or case.from_preview}

    def _side(self, side: bytes | GalleryCase, options: SearchOptions) -> _Single | _Many:
        scales = self._searcher.scales(options)
        if isinstance(side, bytes):
            if not (clip := self._encode_clip(side)):
                return self._single(side)
            return _Many(clip.contents, clip.encoded.vectors[0] * scales, clip.parts.vectors * scales)
        if not (contents := self.files.contents(side)):
            return self._single(*self.files.source(side))
        encoded = self._searcher.gallery.contents([side.id])[0]
        assert encoded.parts is not None
        return _Many(contents, encoded.vectors[0] * scales, encoded.parts[0].vectors * scales)

    def _single(self, source: Source, from_preview: bool = False) -> _Single:
        picture = self._read_picture(source)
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

    def _read_upload(self, content: bytes) -> tuple[Picture, Encoded | None]:
        """The upload's picture. A file of many frames also comes encoded, with every one of them."""
        if not (case := self._encode_clip(content)):
            return self._read_picture(content), None
        return replace(case.picture, path=Path()), case.encoded

    def _encode_clip(self, content: bytes) -> EncodedCase | None:
        """An uploaded file with every one of its frames, or None if it is a single image."""
        upload = HeldImage("upload", content)
        if not isinstance(as_case_input(upload, CaseKind()), CaseFiles):
            return None
        return self._encoder.encode_case(as_case_files(as_case_input(upload, self._encoder.description.cases)))

    def _read_picture(self, source: Source) -> Picture:
        """A model of cases gets an uploaded DICOM file in the tones that it would have in a series."""
        views, cases = self._encoder.views, self._encoder.description.cases
        if not (cases.whole and isinstance(source, bytes) and is_dicom(source[:DICOM_MARK_ENDS])):
            return picture_of(source, Path(), views)
        image = cover_of(as_case_files(HeldImage("", source)), views.settings.window, 0)
        return Picture(Path(), digest_of(source), image.size, views.reduce(image))


def _best(shares: np.ndarray) -> list[list[tuple[int, float]]]:
    order = np.argsort(-shares, axis=1)[:, :_MATCHES_PER_CELL]
    return [
        [(int(cell), float(row[cell])) for cell in cells if row[cell] > 0]
        for row, cells in zip(shares, order, strict=True)
    ]


class GalleryFiles:
    """A case's own files, as long as they are the ones that were indexed."""

    def __init__(self, gallery: Gallery) -> None:
        self._gallery, self._opened = gallery, lru_cache(_OPEN_CASES)(_opened)

    def preview(self, stored_id: str) -> bytes:
        if (preview := self._gallery.preview(stored_id)) is None:
            raise NoSuchCase
        return preview

    def source(self, case: GalleryCase) -> tuple[Source, bool]:
        """The file of a single image, or else the preview; and whether it is the latter."""
        with suppress(UnreadableImage):
            is_there = not case.images and file_of(file := Path(case.path)).is_file()
            if is_there and (str(stamp_of(file)) == case.stamp or digest_of(file) == case.digest):
                return file, False
        return self.preview(case.id), True

    def contents(self, case: GalleryCase) -> CaseImages | None:
        """Of a case of many images. They stay open, so that a step to the next slice reads only that."""
        if not isinstance(stack := case.input, CaseFiles):
            return None
        stamp = str(stack.stamp())
        return self._opened(stack, stamp, None if stamp == case.stamp else case.digest)


def part_of(contents: CaseImages, number: int) -> Part:
    if not 0 <= number < len(contents.parts):
        raise LookalikeError(Message(f"The case has only {len(contents.parts):,} images."))
    return contents.parts[number]


def _opened(stack: CaseFiles, stamp: str, digest: str | None) -> CaseImages | None:
    """The stamp only keys the cache."""
    return open_case(stack) if digest is None or stack.digest() == digest else None
