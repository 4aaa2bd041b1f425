"""The `search` command, which finds the most similar cases in a run's gallery for any number of queries."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain, groupby
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lookalike.api.images import Concepts, Images, as_queries
from lookalike.console import note, progress_bar, warn
from lookalike.data.cases import CaseInput, CaseKind, files_of
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Dataset
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError, some_of
from lookalike.gallery.refinement import Concept, Marked, Refinement, check_example_count
from lookalike.gallery.search import Result, Searcher, SearchOptions
from lookalike.gallery.store import case_id
from lookalike.inference.encoder import Encoder
from lookalike.io.files import absolute
from lookalike.io.pictures import Picture
from lookalike.io.slides import PixelBox, box_of
from lookalike.io.video import time_of
from lookalike.report.picture_file import check_picture_target, write_picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_QUERIES_IN_A_PICTURE, _MAX_QUERIES_IN_A_NOTEBOOK = 40, 8


def search(
    searcher: Searcher,
    queries: Iterable[CaseInput],
    options: SearchOptions,
    out: Path | None,
    overwrite: bool,
    with_masks: Callable[[SearchOptions, Sequence[Path]], SearchOptions] | None = None,
) -> tuple[list[dict[str, Any]], Callable[[], "Figure"]]:
    """Search with each query, and return the rows of all matches and a function that plots the first few queries.

    The rows are one flat list, with the best match first within each query. A folder stands for all its images.
    `with_masks` adds any masks to the options, given each query's path, which is empty unless it is one file.
    """
    expanded = [_expand_query(query, searcher.encoder.description.cases) for query in queries]
    all_items = [image for items, _ in expanded for image in items]
    if out:
        check_picture_target(
            out,
            [
                *(file for item in all_items for file in files_of(item)),
                *(Path(case.path) for case in searcher.gallery.cases([case_id(absolute(out))])),
            ],
            overwrite,
        )
        if not 0 < len(all_items) <= _MAX_QUERIES_IN_A_PICTURE:
            raise LookalikeError(
                f"The picture can show 1 to {_MAX_QUERIES_IN_A_PICTURE} queries, not {len(all_items):,}. Leave out "
                "-o, or search with fewer images."
            )
    if with_masks:
        paths = [item if isinstance(item, Path) else Path() for item in all_items]
        options = with_masks(options, paths)
    if options.exclude_group and not searcher.groups_named(options.exclude_group):
        warn(f"The gallery has no group {options.exclude_group!r}, so nothing is left out.")
    for absence in filter(None, map(searcher.filters.absence, options.where)):
        warn(absence)
    rows, unfamiliar, not_in_gallery, notes = [], [], [], []
    drawn: list[tuple[Picture, Result]] = []
    with progress_bar("Searching", len(all_items)) as advance:
        # Queries that were given one by one have no folder, and are joined so that they are embedded in batches.
        for _, run_of_queries in groupby(expanded, lambda query: id(query[1])):
            lists, (folder, *_) = zip(*run_of_queries, strict=True)
            batches = searcher.encoder.encode_items(list(chain(*lists)), folder.skipped if folder else None)
            for picture, result in chain.from_iterable(
                zip(batch, searcher.search_each(batch, options, encoded=encoded), strict=True)
                for batch, encoded in batches
            ):
                rows += _rows(picture.path, result)
                drawn += [(picture, result)] if out or len(drawn) < _MAX_QUERIES_IN_A_NOTEBOOK else []
                unfamiliar += [picture.path.name] * result.unfamiliar
                not_in_gallery += [picture.path.name] * (options.exclude_own_group and not result.is_in_gallery)
                notes += result.notes
                if result.caveat:
                    warn(f"{picture.path.name}: {result.caveat}")
                advance(1)
            if folder:
                folder.drop_skipped()
    for text in dict.fromkeys(notes):
        note(text)
    if unfamiliar:
        warn(f"These queries are unlike the gallery's images, so their matches may mean little: {some_of(unfamiliar)}.")
    if not_in_gallery:
        warn(
            "These queries are not in the gallery, so their groups are unknown and no group is left out: "
            f"{some_of(not_in_gallery)}."
        )
    if not rows and (options.where or not notes):
        warn("No case of the gallery passes the filters.")

    def plot() -> "Figure":
        from lookalike.report.search_sheet import search_sheet

        shown = partial(searcher.kind.shown, name_of=ClassNames.read(searcher.run.model))
        return search_sheet(
            drawn, searcher.gallery, searcher.run.hides_names, shown, searcher.encoder.views.settings.window
        )

    if out:
        write_picture(plot, out)
        note(f"The picture is {out}")
    return rows, plot


def _embed_examples(encoder: Encoder, examples: Iterable[CaseInput]) -> list[Marked]:
    """Embed the example images of a refinement. A folder stands for all its images."""
    items = [image for example in examples for image in _expand_query(example, encoder.description.cases)[0]]
    check_example_count(len(items))
    return [
        Marked(vector, picture.digest)
        for batch, encoded in encoder.encode_items(items, None)
        for picture, vector in zip(batch, encoded.vectors, strict=True)
    ]


def _expand_query(query: CaseInput, cases: CaseKind) -> tuple[Sequence[CaseInput], Dataset | None]:
    """Return the images or cases that a query stands for.

    For a folder, also return its data set, in which unreadable files are recorded. Otherwise return None for that.
    """
    if not isinstance(query, Path):
        return [query], None
    if not (path := absolute(query)).is_dir():
        return [path], None
    dataset = read_dataset(DataSettings(source=str(path), whole_slides=True), labelled=False, cases=cases)
    return dataset.inputs(), dataset


def _rows(query: Path, result: Result) -> list[dict[str, Any]]:
    """Return a row for each match of one query, as `search --json` prints it."""
    vote, share = result.votes[0] if result.votes else (None, None)
    shared = {"vote": vote, "vote_share": share, "unfamiliar": result.unfamiliar}
    return [
        {"query": str(query), "path": case.path, "label": case.label or None, "similarity": similarity}
        | shared
        | {"group": case.group or None, "columns": dict(case.columns)}
        | ({"parts": result.best_images[case.id]} if case.id in result.best_images else {})
        | ({"slide": str(Path(case.path).parent), "box": list(box)} if (box := _box_of(case.path)) else {})
        | _moment_of(result.matching_image(case))
        | ({"found_for": result.found_for[place], "probability": result.probability(place)} if result.found_for else {})
        for place, (case, similarity) in enumerate(result.neighbours)
    ]


@lru_cache(2**16)
def _box_of(path: str) -> PixelBox | None:
    """Return `box_of` for a stored path. Many queries find the same cases, and parsing a path is slow."""
    return box_of(Path(path))


def _moment_of(image: Path) -> dict[str, Any]:
    """Return the `video` and the `seconds` of a matching image, or nothing if the image is not a frame of a video."""
    return {"video": str(image.parent)} | time if (time := time_of(image)) else {}


def refinement_of(
    encoder: Encoder, more_like: Images | None, less_like: Images | None, concepts: Concepts | None
) -> Refinement:
    """Check and embed the example images with which the user steers a search."""

    def examples(images: Images | None) -> list[Marked]:
        return [] if images is None else _embed_examples(encoder, as_queries(images, encoder.description.cases))

    concepts = {} if concepts is None else concepts
    if not isinstance(concepts, Mapping) or not all(map(_is_concept, concepts.values())):
        raise LookalikeError('Give each concept its examples and its strength, as in {"hair": ("examples/", 0.5)}.')
    named = [Concept(str(name), examples(images), float(strength)) for name, (images, strength) in concepts.items()]
    return Refinement(examples(more_like), examples(less_like), named)


def _is_concept(given: object) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], Real)
