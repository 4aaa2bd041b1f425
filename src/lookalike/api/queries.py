"""Searches, predictions and explanations for the server, which sends one query at a time.

A query is either the bytes of an uploaded file or a case of the gallery. A stored case of several images is not
embedded again, and only the image that the page shows is read.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lookalike.api.uploads import case_of_upload
from lookalike.data.cases import CaseFiles, Part, cover_of, stamp_of
from lookalike.data.joining import as_case_input
from lookalike.data.planes import SeenCase, open_as_seen
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError, Message
from lookalike.explain import Attribution, Shift, attribution_of, explain, pair_shares
from lookalike.gallery.search import REGIONS_NEED_ONE_IMAGE, Result, Searcher, SearchOptions
from lookalike.gallery.store import Gallery, GalleryCase, NoSuchCase, no_preview
from lookalike.inference.encoded import Encoded
from lookalike.io.archives import file_of
from lookalike.io.pictures import Picture, digest_of, held_digest, picture_of
from lookalike.io.reader import DICOM_MARK_ENDS, HeldImage, Source, UnreadableImage, is_dicom
from lookalike.io.video import is_frame_path
from lookalike.prediction.answer import Answer
from lookalike.prediction.evidence import evidence_in, prediction_map
from lookalike.storage.cache import key_of

_MATCHES_PER_CELL = 6
_NOT_IN_GALLERY = "The query image is not in the gallery, so its group is unknown and no group is left out."
_FROM_PREVIEW = "The case's original file is not available, so the search by regions used its stored preview."
# How many cases stay open: a query, its match and the next match. Each may hold a slab of its volume in memory.
_OPEN_CASES = 3
# The embeddings of this many uploads of several images are kept, so that each further request need not embed them all.
_REMEMBERED_UPLOADS = 4


@dataclass(frozen=True)
class _Side:
    """One of the two cases of a match, with the subspace weights of the search. A single image is a case of one."""

    vector: np.ndarray
    """(D,): the embedding of the whole case."""
    image_vectors: np.ndarray
    """(P, D): what each of the case's images adds to `vector`. A blank or unreadable image has a row of zeros."""
    attribute: Callable[[int], Attribution]
    """Splits `vector` over the positions of the image with the given number. The other images count as unplaced."""
    single_image: Image.Image | None = None
    """The reduced image if this side is a single image, and None if it is a case of several images."""
    from_preview: bool = False
    """Whether the gallery's preview stood in for a file that is missing or has changed."""
    are_sections: np.ndarray | bool = False
    """(P,): whether each image is a section through a volume, and not one of its stored slices."""

    def mapped_image(self, other_vector: np.ndarray, number: int | None) -> tuple[int, Attribution]:
        """Return the number and attribution of the image to map. The default is the slice that adds most."""
        if number is None:
            is_usable = self.image_vectors.any(axis=1) & np.logical_not(self.are_sections)
            number = int(np.where(is_usable, self.image_vectors @ other_vector, -np.inf).argmax())
        return number, self.attribute(number)


class Queries:
    """Answers the server's queries with the model and the gallery of one run."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher, self._encoder = searcher, searcher.encoder
        self.files = GalleryFiles(searcher.gallery, self._encoder.views.settings)
        self._uploads: dict[bytes, tuple[Picture, Encoded]] = {}

    def search(self, query: bytes | GalleryCase, options: SearchOptions, without: Sequence[GalleryCase] = ()) -> Result:
        """Return the gallery cases that are most similar to the query.

        The cases in `without` are left out together with their groups, and so is a query that is itself a gallery case.
        """
        if isinstance(query, bytes):
            picture, encoded = self._read_upload(query)
            result = self._searcher.search(picture, options, without, encoded)
            notes = [_NOT_IN_GALLERY] * (options.exclude_own_group and not result.is_in_gallery)
        elif query.images or not options.has_region:
            result, notes = self._searcher.search(query, options, without), []
        else:  # The gallery stores no regions, so the case's image is read again.
            source, from_preview = self.files.source(query, for_regions=True)
            picture = replace(self._read_picture(source), digest=query.digest)
            result = self._searcher.search(picture, options, without, query_case=query)
            notes = [_FROM_PREVIEW] * from_preview
        return replace(result, notes=result.notes + notes)

    def predict(self, content: bytes, level: float) -> Answer:
        """Return the prediction for the bytes of an uploaded file."""
        picture, encoded = self._read_upload(content)
        return self._searcher.predictor.answer(encoded or self._encoder.encode_images([picture.reduced]), level)

    def explain(
        self,
        query: bytes | GalleryCase,
        match: GalleryCase,
        options: SearchOptions,
        number: int | None,
        query_number: int | None,
    ) -> dict[str, Any]:
        """Return the explanation of a match as JSON, together with the best-matching cells for each cell of both maps.

        Only one image of each case is mapped. `number` chooses the image of the match, and `query_number` that of the
        query. The default is the image that adds most to the similarity.
        """
        weights_only = SearchOptions(weights=options.weights, appearance=options.appearance)
        masks = options.gallery_masks
        match_side = self._side(
            match, replace(weights_only, mask=masks.mask_of if masks and masks.vectors([match]) else None)
        )
        query_side = self._side(
            query, replace(weights_only, box=options.box, finding=options.finding, mask=options.mask)
        )
        refine = self._searcher.refiner(options)
        shift = refine(query_side.vector) if refine else Shift()
        query_vector = shift(query_side.vector)
        number, b = match_side.mapped_image(query_vector, number)
        query_number, a = query_side.mapped_image(b.vector, query_number)
        a = a.refined(lambda _: shift)

        explanation, cell_shares = explain(a, b), pair_shares(a, b)
        if query_side.single_image and match_side.single_image:
            with suppress(LookalikeError):  # A model that came without its predictor still explains its matches.
                images = query_side.single_image, match_side.single_image
                explanation = replace(
                    explanation, findings=evidence_in(images, self._encoder, self._searcher.predictor)
                )
        content = explanation.as_json() | {
            "matches_a": _best_cells(cell_shares),
            "matches_b": _best_cells(cell_shares.T),
            "from_preview": query_side.from_preview or match_side.from_preview,
        }
        # The page offers to step through a side's images only if that side has these keys.
        if not query_side.single_image:
            image_shares = shift.scale * query_side.image_vectors @ b.vector
            content |= {"query_image": query_number, "parts_a": image_shares.tolist()}
        if not match_side.single_image:
            content |= {"image": number, "parts_b": (match_side.image_vectors @ query_vector).tolist()}
        return content

    def evidence(self, query: bytes | GalleryCase, name: str | None, number: int | None) -> dict[str, Any]:
        """Return as JSON what each region of one image adds to the prediction of the class or finding `name`.

        For a case of several images, `number` chooses the image. The default is the one that speaks most for `name`.
        """
        mapped = partial(prediction_map, self._encoder, self._searcher.predictor, name)
        if not (several := self._opened_images(query)):
            source, from_preview = (query, False) if isinstance(query, bytes) else self.files.source(query, True)
            return mapped(lambda _: self._read_picture(source).reduced) | {"from_preview": from_preview}
        contents, encoded = several
        return mapped(partial(self._reduced_image, contents), encoded, number) | {"from_preview": False}

    def _opened_images(self, case: bytes | GalleryCase) -> tuple[SeenCase, Encoded] | None:
        """Open a case of several images, with its known embedding. Return None for a single image."""
        if isinstance(case, bytes):
            files = case_of_upload(case, self._encoder.description.cases)
            if not files:
                return None
            return open_as_seen(files, self._encoder.views.settings), self._embedded_upload(files)[1]
        contents = self.files.contents(case)
        return (contents, self._searcher.gallery.contents([case.id])[0]) if contents else None

    def _reduced_image(self, contents: SeenCase, number: int) -> Image.Image:
        part_of(contents, number)
        return contents.reduced_image(number, self._encoder.views)

    def _side(self, case: bytes | GalleryCase, options: SearchOptions) -> _Side:
        """Open an upload or a gallery case as one side of a match, restricted to any regions that `options` name."""
        if several := self._opened_images(case):
            return self._side_of_images(*several, options)
        if isinstance(case, bytes):
            return self._side_of_file(self._read_picture(case), False, options)
        source, from_preview = self.files.source(case, for_regions=options.has_region)
        side = self._side_of_file(replace(self._read_picture(source), digest=case.digest), from_preview, options)
        if options.has_region:
            return side
        # The stored vector is the one that the search used. With it the similarity and the other side's map are exact,
        # even if this side's map comes from the preview, or from a network that runs in another precision.
        vector = self._searcher.gallery.contents([case.id])[0].vectors[0] * self._searcher.scales(options)
        positions = side.attribute(0).positions * (source != no_preview())
        attribution = replace(side.attribute(0), positions=positions, unplaced=vector - positions.sum(axis=(0, 1)))
        return replace(side, vector=vector, image_vectors=vector[None], attribute=lambda _: attribution)

    def _side_of_file(self, picture: Picture, from_preview: bool, options: SearchOptions) -> _Side:
        """Embed a single image as a case of one.

        A stored vector would not do, since a preview or a region of the image has another embedding.
        """
        attribution = self._searcher.query_attribution(picture, options)
        return _Side(attribution.vector, attribution.vector[None], lambda _: attribution, picture.reduced, from_preview)

    def _side_of_images(self, contents: SeenCase, encoded: Encoded, options: SearchOptions) -> _Side:
        """Use the known vectors of a case of several images, so that only the image that is mapped has to be read."""
        if options.has_region:
            raise LookalikeError(Message(REGIONS_NEED_ONE_IMAGE))
        assert encoded.parts is not None
        scales = self._searcher.scales(options)
        vector, image_vectors = encoded.vectors[0] * scales, encoded.parts[0].vectors * scales

        def attribute(number: int) -> Attribution:
            attribution = attribution_of(self._encoder, self._reduced_image(contents, number))
            # An image enters its case with one gain for each subspace, so its stored vector gives their lengths.
            attribution = attribution.weighted(attribution.subspaces.sums(image_vectors[number] ** 2).tolist())
            return replace(attribution, unplaced=vector - attribution.positions.sum(axis=(0, 1)))

        return _Side(vector, image_vectors, attribute, are_sections=encoded.parts[0].are_sections)

    def _read_upload(self, content: bytes) -> tuple[Picture, Encoded | None]:
        """Return the picture of an upload and, only if it has several images, the embedding of them all."""
        files = case_of_upload(content, self._encoder.description.cases)
        return self._embedded_upload(files) if files else (self._read_picture(content), None)

    def _embedded_upload(self, files: CaseFiles) -> tuple[Picture, Encoded]:
        """Embed an upload of several images, unless that was done recently. None of its pixels are kept."""
        key = key_of([(member.name, held_digest(member)) for member in files.members if isinstance(member, HeldImage)])
        if not (embedded := self._uploads.get(key)):
            case = self._encoder.encode_case(files)
            embedded = replace(case.picture, path=Path(), reduced=Image.new("RGB", (1, 1))), case.encoded
            # The dictionary is replaced and not changed, because other threads may be reading it.
            self._uploads = dict([*self._uploads.items(), (key, embedded)][-_REMEMBERED_UPLOADS:])
        return embedded

    def _read_picture(self, source: Source) -> Picture:
        """Read a single image for the model.

        For a model of cases, an uploaded DICOM file gets the grey levels that it would have as part of a series.
        """
        views, cases = self._encoder.views, self._encoder.description.cases
        if not (cases.whole and isinstance(source, bytes) and is_dicom(source[:DICOM_MARK_ENDS])):
            return picture_of(source, Path(), views)
        image = cover_of(as_case_input(HeldImage("", source), cases), views.settings.window, 0)
        return Picture(Path(), digest_of(source), image.size, views.reduce(image))


def _best_cells(shares: np.ndarray) -> list[list[tuple[int, float]]]:
    """Return, for each cell of one image, the other image's best-matching cells and their positive shares."""
    order = np.argsort(-shares, axis=1)[:, :_MATCHES_PER_CELL]
    return [
        [(int(cell), float(row[cell])) for cell in cells if row[cell] > 0]
        for row, cells in zip(shares, order, strict=True)
    ]


class GalleryFiles:
    """Opens the original files of gallery cases, provided that they have not changed since they were indexed."""

    def __init__(self, gallery: Gallery, views: ViewSettings) -> None:
        self._gallery, self._open = gallery, lru_cache(_OPEN_CASES)(partial(_open_if_unchanged, views))

    def preview(self, stored_id: str) -> bytes:
        if (preview := self._gallery.preview(stored_id)) is None:
            raise NoSuchCase
        return preview

    def source(self, case: GalleryCase, for_regions: bool = False) -> tuple[Source, bool]:
        """Return the file of a single image and False, or the case's stored preview and True.

        The preview stands in if the file is missing or has changed, or if the case has several images. A case that was
        shared without its preview gives a grey picture, or an error if the pixels are needed `for_regions`.
        """
        with suppress(UnreadableImage):
            is_there = not case.images and file_of(file := Path(case.path)).is_file()
            if is_there and (str(stamp_of(file)) == case.stamp or digest_of(file) == case.digest):
                return file, False
        if (preview := self.preview(case.id)) == no_preview() and for_regions:
            raise LookalikeError(Message("This case was shared without its preview, so it has no regions to choose."))
        return preview, True

    def contents(self, case: GalleryCase) -> SeenCase | None:
        """Open a case of several images. Return None for a single image, or if the case's files have changed.

        Recent cases stay open, so that stepping to the next slice reads only that slice.
        """
        if not isinstance(case_files := case.input, CaseFiles):
            return None
        stamp = str(case_files.stamp())
        return self._open(case_files, stamp, None if stamp == case.stamp else case.digest)

    def video_around(self, case: GalleryCase, frame_rate: float) -> SeenCase | None:
        """Open the video of which a case is one frame. Return None for any other case, or if the video has changed."""
        if case.images or not is_frame_path(frame := Path(case.path)) or self.source(case)[1]:
            return None
        video = CaseFiles(frame.parent, (frame.parent,), frame_rate=frame_rate)
        return self._open(video, str(video.stamp()), None)


def part_of(contents: SeenCase, number: int) -> Part:
    """Return the case's image with this number, counted from 0. A number out of range is an error."""
    if not 0 <= number < len(contents.parts):
        raise LookalikeError(Message(f"The case has only {len(contents.parts):,} images."))
    return contents.parts[number]


def _open_if_unchanged(views: ViewSettings, case_files: CaseFiles, stamp: str, digest: str | None) -> SeenCase | None:
    """Open a case, or return None if its content no longer has `digest`. Without a digest, nothing is checked.

    `stamp` is unused here. It is part of the key under which `lru_cache` keeps the result.
    """
    return open_as_seen(case_files, views) if digest is None or case_files.digest() == digest else None
