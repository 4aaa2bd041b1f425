"""A run as the server sees it, with one part for each kind of answer."""

from lookalike.data.class_names import ClassNames
from lookalike.gallery.memo import Memo
from lookalike.gallery.search import Searcher
from lookalike.segment.segmenter import Segmenter
from lookalike.server import schemas
from lookalike.server.browsing import Browsing
from lookalike.server.case_files import CaseFiles
from lookalike.server.explanations import Explanations
from lookalike.server.labels import Labels
from lookalike.server.lookup import Lookup
from lookalike.server.names import HiddenNames, ShownNames
from lookalike.server.pictures import Pictures
from lookalike.server.searches import Searches

_MOST_LISTED_VALUES = 300


class Service:
    def __init__(self, searcher: Searcher, segmenter: Segmenter | None, hide_names: bool, edit: bool = False) -> None:
        self._searcher, self._has_masks, self._can_edit = searcher, segmenter is not None, edit
        self.names = HiddenNames(searcher.gallery) if hide_names else ShownNames()
        self.lookup, files = Lookup(searcher, self.names), CaseFiles(searcher.gallery)
        self.searches, self.explanations = Searches(self.lookup, files), Explanations(self.lookup, files)
        self.pictures, self.browsing = Pictures(self.lookup, files, segmenter), Browsing(self.lookup)
        self.labels = Labels(self.lookup, edit)
        self._memo = Memo()

    def count(self) -> int:
        return len(self._searcher.gallery)

    def info(self, most_upload_bytes: int) -> schemas.Info:
        network, filters = self._searcher.encoder.network, self._searcher.filters
        subspaces, classes = network.subspaces, network.description.classes
        controls = {name: self._control_of(name) for name in filters.columns() if any(filters.values(name))}
        hidden = self.names.hidden_columns()
        controls = {name: own for name, own in controls.items() if name not in hidden}
        return schemas.Info(
            cases=self.count(),
            subspaces=[
                schemas.Subspace(name=name, size=size, weight=weight)
                for name, size, weight in zip(subspaces.names, subspaces.sizes, subspaces.weights, strict=True)
            ],
            filters={name: choices for name, (choices, _) in controls.items()},
            ranges={name: span for name, (_, span) in controls.items() if span},
            class_names=ClassNames.read(self._searcher.run.model).of([*filters.choices("label"), *classes]),
            label_kind=self._searcher.kind.name,
            classes=classes,
            most_upload_bytes=most_upload_bytes,
            has_masks=self._has_masks,
            hides_names=self.names.are_hidden,
            can_edit=self._can_edit,
        )

    def _control_of(self, column: str) -> tuple[list[str] | None, tuple[float, float] | None]:
        """Its choices and its range. They are kept, since reading a column of many numbers takes a second."""
        filters = self._searcher.filters

        def control() -> tuple[list[str] | None, tuple[float, float] | None]:
            choices = filters.choices(column)
            return choices if len(choices) <= _MOST_LISTED_VALUES else None, filters.range(column)

        return self._memo.get(column, filters.state_of(column), control)
