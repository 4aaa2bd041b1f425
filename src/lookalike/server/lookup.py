"""Translate between the ids and columns in requests and the gallery's cases.

When names are hidden, this module keeps file names and group ids out of responses, and refuses requests that use them.
"""

import hmac
import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from lookalike.console import warn
from lookalike.errors import LookalikeError, Message, message_of, without_names
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.naming import naming_columns
from lookalike.gallery.overview import name_of
from lookalike.gallery.refinement import Concept, Refinement
from lookalike.gallery.search import Searcher, SearchOptions
from lookalike.gallery.store import Gallery, GalleryCase, case_id
from lookalike.io.reader import UnreadableImage
from lookalike.io.slides import box_of
from lookalike.server import schemas
from lookalike.storage.manifest import reason_without_names

_FIELDS_THAT_ARE_NOT_SEARCH_OPTIONS = {
    "exclude_case",
    "more_like",
    "less_like",
    "concept",
    "number",
    "query_number",
    "mask",
    "gallery_masks",
}


class ShownNames:
    """Describes cases and errors to the client with their file names and group ids."""

    are_hidden = False

    def hidden_columns(self) -> set[str]:
        return set()

    def public_id(self, stored_id: str) -> str:
        return stored_id

    def stored_id(self, public_id: str) -> str:
        return public_id

    def facts(self, cases: list[GalleryCase]) -> list[schemas.CaseFacts]:
        hidden = self.hidden_columns()
        return [
            schemas.CaseFacts(
                id=self.public_id(case.id),
                label=case.label or None,
                name=self._name(case),
                group=None if "group" in hidden else case.group or None,
                columns={title: cell for title, cell in case.columns.items() if title not in hidden},
                has_many_images=bool(case.images),
                kind=_kind_of(case),
                tile=self._tile(Path(case.path)),
            )
            for case in cases
        ]

    def refusal(self, error: LookalikeError) -> str:
        if isinstance(error, UnreadableImage):
            return f"Cannot read the image: {error.reason}."
        return str(error)

    def slide_id(self, slide: Path) -> str:
        return self.public_id(case_id(slide))

    def _tile(self, path: Path) -> schemas.Tile | None:
        return schemas.Tile(slide=self.slide_id(path.parent), box=box) if (box := box_of(path)) else None

    def _name(self, case: GalleryCase) -> str | None:
        return name_of(Path(case.path))


def _kind_of(case: GalleryCase) -> Literal["image", "stack", "video", "slide"]:
    stored = json.loads(case.images or "{}")
    return "slide" if "tiling" in stored else "video" if "frame_rate" in stored else "stack" if stored else "image"


class HiddenNames(ShownNames):
    """Describes cases and errors to the client without file names or group ids.

    A stored id is a plain hash of the path, against which someone could test a guessed name. The ids that the client
    sees are therefore hashed again with a secret key.
    """

    are_hidden = True

    def __init__(self, gallery: Gallery) -> None:
        self._gallery, self._key = gallery, secrets.token_bytes(32)
        self._stored_ids: dict[str, str] = {}
        self._public_ids: dict[str, str] = {}
        self._memo = Memo()

    def hidden_columns(self) -> set[str]:
        """Return the columns that would reveal names.

        Call this after reading cases, since the gallery may have grown.
        """

        def hidden() -> set[str]:
            return {"group", *naming_columns(self._gallery.cases() if self._gallery.kept_columns() else [])}

        return self._memo.get("columns", self._gallery.version, hidden)

    def public_id(self, stored_id: str) -> str:
        if stored_id not in self._public_ids:
            public_id = hmac.digest(self._key, stored_id.encode(), "sha256").hex()[: len(stored_id)]
            self._stored_ids[public_id], self._public_ids[stored_id] = stored_id, public_id
        return self._public_ids[stored_id]

    def stored_id(self, public_id: str) -> str:
        return self._stored_ids.get(public_id, "")

    def refusal(self, error: LookalikeError) -> str:
        if isinstance(error, UnreadableImage):
            return f"Cannot read the image: {reason_without_names(error.reason)}."
        if (detail := without_names(message_of(error))) != str(error):
            warn(f"A request was refused: {error}")
        return detail

    def _name(self, case: GalleryCase) -> None:
        return None


class Lookup:
    def __init__(self, searcher: Searcher, names: ShownNames) -> None:
        self.searcher, self.names = searcher, names

    def case(self, public_id: str) -> GalleryCase:
        return self.searcher.case(self.names.stored_id(public_id))

    def facts(self, public_id: str) -> schemas.CaseFacts:
        return self.names.facts([self.case(public_id)])[0]

    def stored_ids(self, public_ids: Iterable[str]) -> list[str]:
        return list(map(self.names.stored_id, public_ids))

    def check_filters(self, conditions: Sequence[str], by: str | None = None) -> None:
        asked = {by, *(self.searcher.filters.parsed(condition)[0] for condition in conditions)}
        if asked & self.names.hidden_columns():
            raise LookalikeError(
                Message(
                    "Names are hidden on this server, so a column that holds names or ids cannot be used to filter "
                    "or sort."
                )
            )

    def options(self, asked: schemas.Focus) -> SearchOptions:
        if isinstance(asked, schemas.Search):
            self.check_filters(asked.where)
            if asked.exclude_group and self.names.are_hidden:
                raise LookalikeError(
                    Message(
                        "Names are hidden on this server, so exclude_group cannot be used. Pass a case's id as "
                        "exclude_case to leave out its group."
                    )
                )
        concepts = [
            Concept(concept.name, self.stored_ids(concept.examples), concept.strength) for concept in asked.concept
        ]
        refinement = Refinement(self.stored_ids(asked.more_like), self.stored_ids(asked.less_like), concepts)
        options = SearchOptions(**asked.model_dump(exclude=_FIELDS_THAT_ARE_NOT_SEARCH_OPTIONS), refinement=refinement)
        # If the run has no predictor yet, skip the prediction. Fitting one takes minutes, and a search should not wait.
        return options if self.searcher.run.predictor.exists() else replace(options, per_class=0)
