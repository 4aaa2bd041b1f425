"""What the server shows of a gallery's names: all of them, or none."""

import hmac
import secrets
from pathlib import Path

from lookalike.console import warn
from lookalike.data.images.reader import UnreadableImage
from lookalike.data.images.slides import box_of
from lookalike.errors import LookalikeError, message_of, without_names
from lookalike.gallery.case import Case, case_id
from lookalike.gallery.memo import Memo
from lookalike.gallery.naming import naming_columns
from lookalike.gallery.overview import name_of
from lookalike.gallery.store import Gallery
from lookalike.server.schemas import CaseFacts, Tile
from lookalike.storage.reasons import kind_of


class ShownNames:
    are_hidden = False

    def hidden_columns(self) -> set[str]:
        return set()

    def public_id(self, stored_id: str) -> str:
        return stored_id

    def stored_id(self, public_id: str) -> str:
        return public_id

    def facts(self, cases: list[Case]) -> list[CaseFacts]:
        hidden = self.hidden_columns()
        return [
            CaseFacts(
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

    def _tile(self, path: Path) -> Tile | None:
        return Tile(slide=self.slide_id(path.parent), box=box) if (box := box_of(path)) else None

    def _name(self, case: Case) -> str | None:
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

    def _name(self, case: Case) -> None:
        return None
