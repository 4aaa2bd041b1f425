"""From the ids and columns in a request to the gallery's cases, and back. Hidden names never pass either way."""

import hmac
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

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
from lookalike.storage.manifest import kind_of

_NO_OPTIONS = {"exclude_case", "more_like", "less_like", "concept", "number", "query_number"}


class ShownNames:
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


class HiddenNames(ShownNames):
    """A stored id is a plain hash of the path, against which a guessed name could be tried. These ids are keyed."""

    are_hidden = True

    def __init__(self, gallery: Gallery) -> None:
        self._gallery, self._key = gallery, secrets.token_bytes(32)
        self._stored_ids: dict[str, str] = {}
        self._public_ids: dict[str, str] = {}
        self._memo = Memo()

    def hidden_columns(self) -> set[str]:
        """Ask after reading from the gallery, which may just have grown."""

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
            return f"Cannot read the image: {kind_of(error.reason)}."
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
            raise LookalikeError(Message("Names are hidden, so that column cannot be filtered."))

    def options(self, asked: schemas.Focus) -> SearchOptions:
        if isinstance(asked, schemas.Search):
            self.check_filters(asked.where)
            if asked.exclude_group and self.names.are_hidden:
                raise LookalikeError(Message("Names are hidden, so a group cannot be named. Use exclude_case."))
        concepts = [Concept(one.name, self.stored_ids(one.examples), one.strength) for one in asked.concept]
        refinement = Refinement(self.stored_ids(asked.more_like), self.stored_ids(asked.less_like), concepts)
        options = SearchOptions(**asked.model_dump(exclude=_NO_OPTIONS), refinement=refinement)
        # Fitting a missing predictor takes minutes, which no search should wait for.
        return options if self.searcher.run.predictor.exists() else replace(options, per_class=0)
