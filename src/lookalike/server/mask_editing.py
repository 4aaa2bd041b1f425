"""Answers the requests of the mask editor: a case's mask, SAM's corrections, accepted masks and doubtful ones."""

import time
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.api.queries import GalleryFiles, part_of
from lookalike.cache.records import evenly_spaced
from lookalike.data.dataset import Case, Dataset
from lookalike.data.planes import SeenCase
from lookalike.data.reading import label_for_segmenter
from lookalike.data.views import Views
from lookalike.errors import LookalikeError, Message
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.store import GalleryCase
from lookalike.io.mask_writing import colour_of
from lookalike.io.pictures import picture_of
from lookalike.io.raster import Window
from lookalike.io.reader import UnreadableImage, decode, reading
from lookalike.io.structures import label_values
from lookalike.segment.accepted import LONGEST_SIDE, RunLengths, RunMasks, run_lengths
from lookalike.segment.prediction import MaskPredictor
from lookalike.segment.prompts import carried, corrected, main_piece
from lookalike.segment.sam import Embedding, Prompt, Sam, sam_is_installed
from lookalike.server import schemas
from lookalike.server.label_editing import Undone
from lookalike.server.lookup import Lookup
from lookalike.storage.label_log import Edit
from lookalike.storage.mask_log import learned_from, split_mask_key

_SECONDS_OF_CHECKING, _CASES_AT_ONCE, _SLICES_CHECKED = 1.5, 8, 12
_EMBEDDINGS_KEPT = 4


class MaskEditing:
    """The mask editor's side of the server. It exists only if the server was started with --edit."""

    def __init__(self, lookup: Lookup, files: GalleryFiles, masks: RunMasks) -> None:
        self._lookup, self._files, self._masks, searcher = lookup, files, masks, lookup.searcher
        self._gallery, self._model, self._run = searcher.gallery, searcher.encoder.description, searcher.run
        self._memo, self._embedding = Memo(), lru_cache(_EMBEDDINGS_KEPT)(self._embed)
        self._undone = Undone()

    def summary(self, page: schemas.Page) -> schemas.MaskEdits:
        edits = self._masks.log.edits()[::-1]
        return schemas.MaskEdits(
            accepted=len(self._masks.log.labels()),
            total=len(edits),
            edits=self._described(edits[page.offset : page.offset + page.limit]),
        )

    def mask(self, case_id: str, number: int) -> schemas.EditableMask:
        case, structures = self._lookup.case(case_id), self._masks.structures()
        size = self._image(case, number, None).size[::-1]
        found, origin = self._masks.best(case.digest, number, lambda views: self._reduced(case, number, views), size)
        return schemas.EditableMask(
            **run_lengths(found).model_dump(),
            structures=[structure.name for structure in structures],
            colours=["#{:02x}{:02x}{:02x}".format(*colour_of(index)) for index in range(len(found))],
            may_overlap=not label_values(structures),
            origin=origin,
            takes_prompts=sam_is_installed(),
        )

    def prepare(self) -> None:
        self._sam()

    def correct(self, case_id: str, view: schemas.ImageInView, asked: schemas.Correction) -> RunLengths:
        case, prompt = self._lookup.case(case_id), Prompt(asked.box, asked.clicks)
        embedding = self._embedding(case_id, case.digest, view.number, view.window)
        return run_lengths(corrected(self._sam(), embedding, asked.decoded()[0], prompt)[None])

    def carry(self, case_id: str, view: schemas.ImageInView, asked: schemas.Carrying) -> RunLengths | None:
        case, (mask, at_start, *last) = self._lookup.case(case_id), asked.decoded()
        first, piece = self._image(case, asked.start, view.window), main_piece(at_start, asked.box)
        try:
            image = self._image(case, view.number, view.window)
        except UnreadableImage:
            return None
        embedding = self._embedding(case_id, case.digest, view.number, view.window)
        found = carried(self._sam(), embedding, image, mask, last[0] if last else piece, (first, piece))
        return None if found is None else run_lengths(found)

    def accept(self, case_id: str, number: int, new: schemas.NewMask) -> schemas.MaskEdit:
        case, structures = self._lookup.case(case_id), self._masks.structures()
        if not case.digest:
            raise LookalikeError(Message("A shared copy has no images to train on, so it keeps no masks."))
        if new.structures != [structure.name for structure in structures] or len(new.runs) != (len(structures) or 1):
            raise LookalikeError(
                Message("The run's structures have changed. Reload the page, and draw the mask again.")
            )
        if (new.width, new.height) != (size := self._image(case, number, None).size):
            raise LookalikeError(Message(f"The mask of this image must have {size[0]} × {size[1]} pixels."))
        return self._described([self._masks.accept(case.digest, number, new, structures)])[0]

    def undo(self, number: int) -> schemas.MaskEdit:
        return self._described([self._undone.keep(self._masks.log.undo(number))])[0]

    def redo(self, number: int) -> schemas.MaskEdit:
        edit = self._undone.pop(number, None)
        if edit is None or not self._described([edit])[0].case:
            raise LookalikeError(Message("There is no such edit to redo. Accept the mask again."))
        return self._described([self._masks.log.add(edit.by_digest)])[0]

    def doubts(self, asked: schemas.DoubtsWanted) -> schemas.DoubtfulMasks:
        """Return the most doubtful of the cases that have been checked, after checking some more if that is wanted.

        Cases with a true mask are left out. The ids are hashes, so their order is a random one.
        """
        done = learned_from(self._run) | {split_mask_key(key)[0] for key in self._masks.log.labels()}
        waiting = [case_id for case_id, digest in self._digests().items() if digest not in done]
        if not self._masks.has_segmenter:
            return self._doubtful(dict.fromkeys(waiting[: asked.count], (None, None)), 0, len(waiting))
        segmenter = self._masks.segmenter()
        known: dict[str, tuple[float, int | None]] = self._memo.get("doubts", segmenter, dict)
        unchecked = [case_id for case_id in waiting if case_id not in known]
        if asked.more or len(waiting) - len(unchecked) < asked.count:
            deadline = time.monotonic() + _SECONDS_OF_CHECKING
            step = 1 if self._model.cases.whole else _CASES_AT_ONCE
            for start in range(0, len(unchecked), step):
                known |= self._check(segmenter, self._gallery.cases(unchecked[start : start + step]))
                if time.monotonic() > deadline:
                    break
        checked = sorted((case_id for case_id in waiting if case_id in known), key=lambda case_id: -known[case_id][0])
        worst = {case_id: known[case_id] for case_id in checked[: asked.count] if known[case_id][0] >= 0}
        return self._doubtful(worst, len(checked), len(waiting))

    def _doubtful(
        self, found: Mapping[str, tuple[float | None, int | None]], checked: int, total: int
    ) -> schemas.DoubtfulMasks:
        cases = self._gallery.cases(list(found))
        listed = [
            schemas.DoubtfulMask(**vars(facts), doubt=found[case.id][0], best_image=found[case.id][1])
            for case, facts in zip(cases, self._lookup.names.facts(cases), strict=True)
        ]
        return schemas.DoubtfulMasks(cases=listed, checked=checked, total=total)

    def _digests(self) -> dict[str, str]:
        """Return by id, in the order of the ids, the digest of each case whose masks a segmenter could learn from."""

        def digests() -> dict[str, str]:
            cases = (case for case in self._gallery.each_case() if bool(case.images) == self._model.cases.whole)
            return dict(sorted((case.id, case.digest) for case in cases if case.digest))

        return self._memo.get("digests", self._gallery.version, digests)

    def _check(self, segmenter: MaskPredictor, cases: list[GalleryCase]) -> dict[str, tuple[float, int | None]]:
        """Return each case's doubt and its most doubtful image. A case that cannot be read gets a negative doubt."""
        labelled = Dataset([Case(Path(case.path), case.label) for case in cases], kind=self._model.label_kind)
        label_for_segmenter(labelled, self._model.label_kind, segmenter.description.settings.background_class)
        found: dict[str, tuple[float, int | None]] = {}
        for case, label in zip(cases, labelled.labels().tolist(), strict=True):
            try:
                numbers = evenly_spaced(np.array(self._outlined_images(case), int), _SLICES_CHECKED).tolist()
                images = [self._reduced(case, number, segmenter.views) for number in numbers]
            except LookalikeError:
                images = []
            doubts = [segmenter.doubt(values, label) for values in segmenter.per_structure(images)] if images else [-1]
            found[case.id] = max(doubts), numbers[int(np.argmax(doubts))] if images and case.images else None
        return found

    def _described(self, edits: list[Edit]) -> list[schemas.MaskEdit]:
        keys = [split_mask_key(next(iter(edit.by_digest()))) for edit in edits]
        cases = self._gallery.cases_with("digest", [digest for digest, _ in keys])
        facts = dict(zip((case.digest for case in cases), self._lookup.names.facts(cases), strict=True))
        return [
            schemas.MaskEdit(number=edit.number, time=edit.time, case=facts.get(digest), image=image)
            for edit, (digest, image) in zip(edits, keys, strict=True)
        ]

    def _contents(self, case: GalleryCase) -> SeenCase:
        if not self._model.cases.whole:
            raise LookalikeError(
                Message("This run was made from single images, so it cannot learn from masks in a case of many images.")
            )
        if not (contents := self._files.contents(case)):
            raise LookalikeError(Message("The files of this case have changed. Index it again to edit its masks."))
        return contents

    def _outlined_images(self, case: GalleryCase) -> list[int]:
        """Return the numbers of the images that a segmenter outlines in a case: no sections, and one sequence."""
        if not case.images:
            return [0]
        contents, first = self._contents(case), next(iter(self._model.views.sequences or ()), "")
        sequence = self._masks.segmenter().sequence if self._masks.has_segmenter else first
        wanted = ("", ""), (sequence, "")
        return [number for number in range(len(contents.parts)) if contents.stacks.name(number) in wanted]

    def _image(self, case: GalleryCase, number: int, window: Window | None) -> Image.Image:
        """Return an image as it is shown, at the size at which its mask is drawn."""
        if number not in self._outlined_images(case):
            raise LookalikeError(Message("Masks are drawn on the slices of the sequence that the segmenter outlines."))
        window = window or self._model.views.window
        if case.images:
            with reading((part := part_of(self._contents(case), number)).path):
                image = part.read(window)
        else:
            image = decode(
                self._files.source(case, True)[0], Path(), window, lambda size: LONGEST_SIDE / max(size)
            ).image
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        return image

    def _reduced(self, case: GalleryCase, number: int, views: Views) -> Image.Image:
        if case.images:
            return self._contents(case).reduced_image(number, views)
        return picture_of(self._files.source(case, True)[0], Path(), views).reduced

    def _sam(self) -> Sam:
        return self._memo.get("sam", None, lambda: Sam(self._masks.device))

    def _embed(self, case_id: str, digest: str, number: int, window: Window | None) -> Embedding:
        """`digest` is unused here. It is part of the key under which the result is kept."""
        return self._sam().embed(self._image(self._lookup.case(case_id), number, window))
