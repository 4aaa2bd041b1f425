"""The answers of the HTTP API."""

import io
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from fastapi import HTTPException
from PIL import Image

from lookalike.data.cases.contents import cover_of, image_of
from lookalike.data.cases.stack import Stack
from lookalike.data.class_names import ClassNames
from lookalike.data.images.archives import file_of
from lookalike.data.images.pictures import Picture, as_jpeg, digest_of, picture_of
from lookalike.data.images.reader import Source, UnreadableImage, decode
from lookalike.data.views import Views
from lookalike.errors import LookalikeError, Message
from lookalike.explain.cases import side_of
from lookalike.explain.explanation import explain, pair_shares
from lookalike.explain.spread import spread_of
from lookalike.gallery.answer import rows_of
from lookalike.gallery.case import Case
from lookalike.gallery.evidence import evidence_in
from lookalike.gallery.search import Searcher, SearchOptions
from lookalike.gallery.store import matrix
from lookalike.metrics.projection import MOST_POINTS, plane_layout
from lookalike.segment.frames import at_size
from lookalike.segment.overlay import with_outline
from lookalike.segment.segmenter import Segmenter
from lookalike.server import schemas
from lookalike.server.names import HiddenNames, ShownNames

_DISPLAY_SIDE, _MATCHES_PER_CELL, _MOST_LISTED_VALUES = 900, 6, 300
_COLUMNS_AT_ONCE = 64
_NO_SUCH_CASE = "The gallery has no such case."


class Service:
    def __init__(self, searcher: Searcher, segmenter: Segmenter | None, hide_names: bool) -> None:
        self._searcher, self._gallery, self._encoder = searcher, searcher.gallery, searcher.encoder
        self._segmenter, self.names = segmenter, HiddenNames(self._gallery) if hide_names else ShownNames()
        self._layout: tuple[int, list[schemas.Point]] = (-1, [])

    def count(self) -> int:
        return len(self._gallery)

    def info(self, most_upload_bytes: int) -> schemas.Info:
        subspaces, filters = self._encoder.network.subspaces, self._searcher.filters
        values = {name: filters.choices(name) for name in filters.columns()}
        labels = [*values["label"], *self._encoder.network.description.classes]
        hidden = self.names.hidden_columns()
        values = {name: own for name, own in values.items() if name not in hidden}
        return schemas.Info(
            cases=len(self._gallery),
            subspaces=[
                schemas.Subspace(name=name, size=size, weight=weight)
                for name, size, weight in zip(subspaces.names, subspaces.sizes, subspaces.weights, strict=True)
            ],
            filters={
                name: own if len(own) <= _MOST_LISTED_VALUES else None for name, own in values.items() if any(own)
            },
            class_names=ClassNames.read(self._searcher.run.model).of(labels),
            label_kind=self._searcher.kind.name,
            classes=self._encoder.network.description.classes,
            most_upload_bytes=most_upload_bytes,
            has_masks=self._segmenter is not None,
        )

    def search(self, content: bytes, query: schemas.Search) -> schemas.Found:
        picture, hidden = _picture(content, self._encoder.views), self.names.hidden_columns()
        if hidden & {self._searcher.filters.parsed(condition)[0] for condition in query.where}:
            raise LookalikeError(Message("Names are hidden, so that column cannot be filtered."))
        if query.exclude_group and "group" in hidden:
            raise LookalikeError(Message("Names are hidden, so a group cannot be named. Use exclude_case."))
        without = [self._case(query.exclude_case)] if query.exclude_case else []
        options = SearchOptions(**query.model_dump(exclude={"exclude_case"}))
        result = self._searcher.search(picture, options, without)
        facts = self.names.facts([case for case, _ in result.neighbours])
        is_stranger = query.exclude_own_group and not result.is_in_gallery
        return schemas.Found(
            neighbours=[
                schemas.Neighbour(
                    **vars(own),
                    similarity=value,
                    probability=result.probability(place),
                    best_image=next((one["number"] for one in result.best_images.get(case.id, ())), None),
                )
                for place, (own, (case, value)) in enumerate(zip(facts, result.neighbours, strict=True))
            ],
            votes=[schemas.Vote(label=label, share=share) for label, share in result.votes],
            unfamiliar=result.unfamiliar,
            unknown_group=bool(query.exclude_group and not self._searcher.groups_named(query.exclude_group)),
            notes=result.notes + ["The image is not in the gallery, so no group is left out."] * is_stranger,
        )

    def predict(self, content: bytes, level: float) -> schemas.Predicted:
        encoded = self._encoder.encode_images([_picture(content, self._encoder.views).reduced])
        answer, classes = self._searcher.predictor.answer(encoded, level), self._encoder.network.description.classes
        return schemas.Predicted(
            predicted=answer.predicted[0],
            probabilities=dict(zip(classes, answer.probabilities[0].tolist(), strict=True)),
            differential=answer.differential[0],
            unfamiliar=bool(answer.unfamiliar[0]),
            notes=answer.notes,
            grade=rows_of(answer)[0].get("grade"),
        )

    def explain(self, content: bytes, case_id: str, focus: schemas.Focus) -> schemas.Explained:
        if stack := self._stack_of(case_id):
            return self._explain_case(content, stack, focus)
        other, from_preview = self._file_of(case_id)
        query, match = (_picture(one, self._encoder.views) for one in (content, other))
        options = SearchOptions(**focus.model_dump())
        a = self._searcher.query_spread(query.reduced, query.size, options)
        b = spread_of(self._encoder, match.reduced).weighted(self._searcher.weights(options))
        shares, why = pair_shares(a, b), explain(a, b)
        with suppress(LookalikeError):  # A model that came without its predictor still explains its matches.
            pair = query.reduced, match.reduced
            why = replace(why, findings=evidence_in(pair, self._encoder, self._searcher.predictor))
        return schemas.Explained(
            **why.as_json(), matches_a=_best(shares), matches_b=_best(shares.T), from_preview=from_preview
        )

    def _explain_case(self, content: bytes, stack: Stack, focus: schemas.Focus) -> schemas.Explained:
        query, options = _picture(content, self._encoder.views), SearchOptions(**focus.model_dump())
        a = self._searcher.query_spread(query.reduced, query.size, options)
        case, scales = (
            self._encoder.encode_case(stack),
            np.sqrt(self._encoder.network.subspaces.scales(self._searcher.weights(options))),
        )
        side = side_of(self._encoder, case, scales, a.vector)
        # The case's other images add to the match, and have no place in this one's map.
        b = replace(side.best, whole=case.encoded.vectors[0] * scales - side.best.parts.sum(axis=(0, 1)))
        shares = pair_shares(a, b)
        found = {"matches_a": _best(shares), "matches_b": _best(shares.T), "image": side.number, "from_preview": False}
        return schemas.Explained(**explain(a, b).as_json() | found)

    def view(self, content: Source, outlined: bool) -> bytes:
        window = self._encoder.views.settings.window
        image = decode(content, Path(), window, lambda size: _DISPLAY_SIDE / max(size)).image
        image.thumbnail((_DISPLAY_SIDE, _DISPLAY_SIDE))
        return as_jpeg(with_outline(image, self._mask_of(content, image.size)) if outlined else image, _DISPLAY_SIDE)

    def mask(self, content: bytes) -> bytes:
        png = io.BytesIO()
        Image.fromarray(self._mask_of(content) * np.uint8(255)).save(png, "PNG")
        return png.getvalue()

    def case(self, case_id: str) -> schemas.CaseFacts:
        return self.names.facts([self._case(case_id)])[0]

    def preview(self, case_id: str) -> bytes:
        if (preview := self._gallery.preview(self.names.stored_id(case_id))) is None:
            raise HTTPException(404, _NO_SUCH_CASE)
        return preview

    def image(self, case_id: str, outlined: bool, number: int | None) -> bytes:
        if stack := self._stack_of(case_id):
            window = self._encoder.views.settings.window
            image = (
                cover_of(stack, window, _DISPLAY_SIDE)
                if number is None
                else image_of(stack, number, window, _DISPLAY_SIDE)
            )
            return self.view(as_jpeg(image, _DISPLAY_SIDE), outlined) if outlined else as_jpeg(image, _DISPLAY_SIDE)
        return self.view(self._file_of(case_id)[0], outlined)

    def layout(self) -> list[schemas.Point]:
        if (version := self._gallery.version) != self._layout[0]:
            rows = self._gallery.sample(["id", "label", "vector"], MOST_POINTS)
            places = zip(
                map(self.names.public_id, rows["id"].to_pylist()),
                rows["label"].to_pylist(),
                plane_layout(matrix(rows["vector"])).tolist(),
                strict=True,
            )
            self._layout = (
                version,
                [schemas.Point(id=one, label=label or None, x=x, y=y) for one, label, (x, y) in places],
            )
        return self._layout[1]

    def _mask_of(self, content: Source, size: tuple[int, int] | None = None) -> np.ndarray:
        if self._segmenter is None:
            raise LookalikeError(
                Message("The run has no segmenter. Make one with `lookalike segment train`, and serve again.")
            )
        picture = _picture(content, self._segmenter.views)
        probability = self._segmenter.probabilities([picture.reduced])[0]
        return _above(self._segmenter.threshold, probability, size or picture.size)

    def _case(self, case_id: str) -> Case:
        if not (found := self._gallery.cases([self.names.stored_id(case_id)])):
            raise HTTPException(404, _NO_SUCH_CASE)
        return found[0]

    def _stack_of(self, case_id: str) -> Stack | None:
        """Of a case of many images, if its files are as they were indexed."""
        item = (case := self._case(case_id)).item
        return (
            item
            if isinstance(item, Stack) and (str(item.stamp()) == case.stamp or item.digest() == case.digest)
            else None
        )

    def _file_of(self, case_id: str) -> tuple[Source, bool]:
        """The case's file if it is still the one that was indexed, else its preview; and whether it is the latter."""
        case = self._case(case_id)
        with suppress(UnreadableImage):
            if not case.images and file_of(file := Path(case.path)).is_file() and digest_of(file) == case.digest:
                return file, False
        return self.preview(case_id), True


def _picture(content: Source, views: Views) -> Picture:
    return picture_of(content, Path(), views)


def _above(threshold: float, probability: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """As `at_size(...) > threshold`, without floats for a whole large image. Pillow too resizes rows, then columns."""
    width, height = size
    wide, mask = at_size(probability, (len(probability), width)), np.empty((height, width), bool)
    for left in range(0, width, _COLUMNS_AT_ONCE):
        strip = wide[:, left : left + _COLUMNS_AT_ONCE]
        mask[:, left : left + _COLUMNS_AT_ONCE] = at_size(strip, (height, strip.shape[1])) > threshold
    return mask


def _best(shares: np.ndarray) -> list[list[tuple[int, float]]]:
    order = np.argsort(-shares, axis=1)[:, :_MATCHES_PER_CELL]
    return [
        [(int(cell), float(row[cell])) for cell in cells if row[cell] > 0]
        for row, cells in zip(shares, order, strict=True)
    ]
