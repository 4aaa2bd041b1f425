"""From what a request names to the gallery's cases and columns. What is hidden cannot be asked about."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from lookalike.data.cases.contents import cover_of
from lookalike.data.cases.stack import as_stack
from lookalike.data.images.held import HeldImage
from lookalike.data.images.pictures import Picture, digest_of, picture_of
from lookalike.data.images.reader import DICOM_MARK_ENDS, Source, is_dicom
from lookalike.errors import LookalikeError, Message
from lookalike.gallery.case import Case
from lookalike.gallery.refinement import Concept, Refinement
from lookalike.gallery.search import Searcher, SearchOptions
from lookalike.server import schemas
from lookalike.server.names import ShownNames

_NO_OPTIONS = {"exclude_case", "more_like", "less_like", "concept", "number", "query_number"}


class Lookup:
    def __init__(self, searcher: Searcher, names: ShownNames) -> None:
        self.searcher, self.names = searcher, names

    def case(self, public_id: str) -> Case:
        return self.searcher.case(self.names.stored_id(public_id))

    def picture(self, source: Source) -> Picture:
        """A model of cases gets an uploaded DICOM file in the tones that it would have in a series."""
        views, cases = self.searcher.encoder.views, self.searcher.encoder.network.description.cases
        if not (cases.whole and isinstance(source, bytes) and is_dicom(source[:DICOM_MARK_ENDS])):
            return picture_of(source, Path(), views)
        image = cover_of(as_stack(HeldImage("", source)), views.settings.window, 0)
        return Picture(Path(), digest_of(source), image.size, views.reduce(image))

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
