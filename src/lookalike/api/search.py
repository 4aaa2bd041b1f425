"""Searching a run's gallery, for the command, the model object and the server."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lookalike.api.images import Concepts, Images, as_queries
from lookalike.console import note, progress_bar, warn
from lookalike.data.cases import CaseFiles, CaseInput, CaseKind
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Dataset
from lookalike.data.joining import as_case_input
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError, some_of
from lookalike.gallery.refinement import Concept, Marked, Refinement, check_example_count
from lookalike.gallery.search import Result, Searcher, SearchOptions
from lookalike.gallery.store import case_id
from lookalike.inference.encoder import Encoder
from lookalike.io.files import absolute
from lookalike.io.pictures import Picture
from lookalike.io.slides import box_of
from lookalike.report.picture_file import check_picture_target, write_picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DRAWN, _MOST_IN_A_NOTEBOOK = 40, 8


def search(
    searcher: Searcher, queries: Iterable[CaseInput], options: SearchOptions, out: Path | None, overwrite: bool
) -> tuple[list[dict[str, Any]], Callable[[], "Figure"]]:
    """One flat list, best first within each query, and a way to plot the first. A folder stands for its images."""
    sets = [_images_of(query, searcher.encoder.description.cases) for query in queries]
    paths = [image for own, _ in sets for image in own]
    if out:
        check_picture_target(
            out,
            [
                *(one for own in paths for one in (own.members if isinstance(own, CaseFiles) else [own])),
                *(Path(case.path) for case in searcher.gallery.cases([case_id(absolute(out))])),
            ],
            overwrite,
        )
        if not 0 < len(paths) <= _MOST_DRAWN:
            raise LookalikeError(f"A picture holds 1 to {_MOST_DRAWN} queries, not {len(paths):,}. Leave out -o.")
    if options.exclude_group and not searcher.groups_named(options.exclude_group):
        warn(f"The gallery has no group {options.exclude_group!r}, so nothing is left out.")
    rows, unfamiliar, strangers, notes = [], [], [], []
    drawn: list[tuple[Picture, Result]] = []
    with progress_bar("Searching", len(paths)) as advance:
        for own, folder in sets:
            skipped = folder.skipped if folder else None
            for picture, encoded in (
                (one, of_batch[row : row + 1])
                for batch, of_batch in searcher.encoder.encode_items(own, skipped)
                for row, one in enumerate(batch)
            ):
                result = searcher.search(picture, options, encoded=encoded)
                rows += _rows(picture.path, result)
                drawn += [(picture, result)] if out or len(drawn) < _MOST_IN_A_NOTEBOOK else []
                unfamiliar += [picture.path.name] * result.unfamiliar
                strangers += [picture.path.name] * (options.exclude_own_group and not result.is_in_gallery)
                notes += result.notes
                if result.caveat:
                    warn(f"{picture.path.name}: {result.caveat}")
                advance(1)
            if folder:
                folder.drop_skipped()
    for text in dict.fromkeys(notes):
        note(text)
    if unfamiliar:
        warn(f"Unlike the gallery's images, so that the matches may mean little: {some_of(unfamiliar)}.")
    if strangers:
        warn(f"Not in the gallery, so no group of theirs is left out: {some_of(strangers)}.")
    if not rows and (options.where or not notes):
        warn("No case of the gallery passes the filters.")

    def plot() -> "Figure":
        from lookalike.report.pictures import search_sheet

        shown = partial(searcher.kind.shown, name_of=ClassNames.read(searcher.run.model))
        return search_sheet(
            drawn, searcher.gallery, searcher.run.hides_names, shown, searcher.encoder.views.settings.window
        )

    if out:
        write_picture(plot, out)
        note(f"The picture is {out}")
    return rows, plot


def _marked(encoder: Encoder, examples: Iterable[CaseInput]) -> list[Marked]:
    """A folder stands for its images."""
    items = [image for one in examples for image in _images_of(one, encoder.description.cases)[0]]
    check_example_count(len(items))
    return [
        Marked(vector, picture.digest)
        for batch, encoded in encoder.encode_items(items, None)
        for picture, vector in zip(batch, encoded.vectors, strict=True)
    ]


def _images_of(query: CaseInput, cases: CaseKind) -> tuple[Sequence[CaseInput], Dataset | None]:
    """Of a folder, also its data set, in which unreadable files are noted."""
    if not isinstance(query, Path):
        return [query], None
    if not (path := absolute(query)).is_dir():
        return [as_case_input(path, cases)], None
    dataset = read_dataset(DataSettings(source=str(path), whole_slides=True), labelled=False, cases=cases)
    return dataset.inputs(), dataset


def _rows(query: Path, result: Result) -> list[dict[str, Any]]:
    vote, share = result.votes[0] if result.votes else (None, None)
    shared = {"vote": vote, "vote_share": share, "unfamiliar": result.unfamiliar}
    return [
        {"query": str(query), "path": case.path, "label": case.label or None, "similarity": similarity}
        | shared
        | {"group": case.group or None, "columns": case.columns}
        | ({"parts": result.best_images[case.id]} if case.id in result.best_images else {})
        | ({"slide": str(Path(case.path).parent), "box": list(box)} if (box := box_of(Path(case.path))) else {})
        | ({"found_for": result.found_for[place], "probability": result.probability(place)} if result.found_for else {})
        for place, (case, similarity) in enumerate(result.neighbours)
    ]


def refinement_of(
    encoder: Encoder, more_like: Images | None, less_like: Images | None, concepts: Concepts | None
) -> Refinement:
    def examples(images: Images | None) -> list[Marked]:
        return [] if images is None else _marked(encoder, as_queries(images, encoder.description.cases))

    concepts = {} if concepts is None else concepts
    if not isinstance(concepts, Mapping) or not all(map(_is_concept, concepts.values())):
        raise LookalikeError('Give each concept its examples and its strength, as in {"hair": ("examples/", 0.5)}.')
    named = [Concept(str(name), examples(images), float(strength)) for name, (images, strength) in concepts.items()]
    return Refinement(examples(more_like), examples(less_like), named)


def _is_concept(given: object) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], Real)
