"""The state of a served run, and the parts that answer its requests."""

from fastapi import HTTPException

from lookalike.api.queries import Queries
from lookalike.data.class_names import ClassNames
from lookalike.data.nouns import group_noun
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.search import Searcher
from lookalike.segment.accepted import RunMasks
from lookalike.server import schemas
from lookalike.server.browsing import Browsing
from lookalike.server.label_editing import LabelEditing
from lookalike.server.lookup import HiddenNames, Lookup, ShownNames
from lookalike.server.mask_editing import MaskEditing
from lookalike.server.pictures import Pictures
from lookalike.server.searches import Searches

_MOST_LISTED_VALUES = 300


class Service:
    """Everything that the routes need to answer requests about one run."""

    def __init__(self, searcher: Searcher, masks: RunMasks, hide_names: bool, edit: bool = False) -> None:
        self._searcher, self._masks, self._can_edit = searcher, masks, edit
        self.names = HiddenNames(searcher.gallery) if hide_names else ShownNames()
        self.lookup, queries = Lookup(searcher, self.names), Queries(searcher)
        self.searches = Searches(self.lookup, queries, masks)
        self.pictures, self.browsing = Pictures(self.lookup, queries.files, masks), Browsing(self.lookup)
        self._labels = LabelEditing(self.lookup) if edit else None
        self._mask_editing = MaskEditing(self.lookup, queries.files, masks) if edit else None
        self._memo, self._grouped_by = Memo(), searcher.run.read_manifest().grouped_by

    @property
    def labels(self) -> LabelEditing:
        if self._labels is None:
            raise HTTPException(403, "Labelling is off. Start the server with --edit.")
        return self._labels

    @property
    def mask_editing(self) -> MaskEditing:
        if self._mask_editing is None:
            raise HTTPException(403, "Editing masks is off. Start the server with --edit.")
        return self._mask_editing

    def count(self) -> int:
        return len(self._searcher.gallery)

    def info(self, most_upload_bytes: int) -> schemas.Info:
        encoder, filters = self._searcher.encoder, self._searcher.filters
        subspaces, classes = encoder.subspaces, encoder.description.classes
        controls = {name: self._filter_control(name) for name in filters.columns() if any(filters.values(name))}
        hidden = self.names.hidden_columns()
        controls = {name: control for name, control in controls.items() if name not in hidden}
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
            group_noun=_word_for_groups(self._grouped_by),
            most_upload_bytes=most_upload_bytes,
            has_masks=self._masks.has_any,
            hides_names=self.names.are_hidden,
            can_edit=self._can_edit,
        )

    def _filter_control(self, column: str) -> tuple[list[str] | None, tuple[float, float] | None]:
        """Return the values that a column's filter offers (None if there are too many), and the column's numeric range.

        The result is cached, since reading a column of many numbers takes a second.
        """
        filters = self._searcher.filters

        def control() -> tuple[list[str] | None, tuple[float, float] | None]:
            choices = filters.choices(column)
            return choices if len(choices) <= _MOST_LISTED_VALUES else None, filters.range(column)

        return self._memo.get(column, filters.state_of(column), control)


def _word_for_groups(grouped_by: str) -> str:
    """Return what the groups are, such as "patient", or "patient or study" if their ids have several sources."""
    nouns = dict.fromkeys(map(group_noun, grouped_by.split(", then ")))
    return "group" if "group" in nouns else " or ".join(nouns)
