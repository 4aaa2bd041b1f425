"""The `search` command."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from lookalike.console import note, progress_bar, warn
from lookalike.data.batches import read_pictures
from lookalike.data.dataset import Dataset, Sample
from lookalike.data.images.files import absolute
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError, some_of
from lookalike.gallery.case import case_id
from lookalike.gallery.search import Result, Searcher, SearchOptions
from lookalike.report.picture_file import check_picture_target

_MOST_DRAWN = 40


def search(
    searcher: Searcher, queries: Iterable[str | Path], options: SearchOptions, out: Path | None, overwrite: bool
) -> list[dict[str, Any]]:
    """One flat list, best first within each query. A folder stands for all its images."""
    sets = [(_images_of(query), query.is_dir()) for query in map(absolute, queries)]
    paths = [sample.path for dataset, _ in sets for sample in dataset.samples]
    if out:
        check_picture_target(
            out, [*paths, *(Path(case.path) for case in searcher.gallery.cases([case_id(absolute(out))]))], overwrite
        )
        if not 0 < len(paths) <= _MOST_DRAWN:
            raise LookalikeError(f"A picture holds 1 to {_MOST_DRAWN} queries, not {len(paths):,}. Leave out -o.")
    if options.exclude_group and not searcher.groups_named(options.exclude_group):
        warn(f"The gallery has no group {options.exclude_group!r}, so nothing is left out.")
    rows, drawn, unfamiliar, strangers = [], [], [], []
    with progress_bar("Searching", len(paths)) as advance:
        for dataset, is_folder in sets:
            own, skipped = [sample.path for sample in dataset.samples], dataset.skipped if is_folder else None
            for picture in chain.from_iterable(read_pictures(searcher.encoder.views, own, skipped)):
                result = searcher.search(picture, options)
                rows += _rows(picture.path, result)
                drawn += [(picture, result)] if out else []
                unfamiliar += [picture.path.name] * result.unfamiliar
                strangers += [picture.path.name] * (options.exclude_own_group and not result.is_in_gallery)
                advance(1)
            dataset.drop_skipped()
    if unfamiliar:
        warn(f"Unlike the gallery's images, so that the matches may mean little: {some_of(unfamiliar)}.")
    if strangers:
        warn(f"Not in the gallery, so no group of theirs is left out: {some_of(strangers)}.")
    if not rows:
        warn("No case of the gallery passes the filters.")
    if out:
        from lookalike.report.search_sheet import write_search_sheet

        write_search_sheet(drawn, searcher.gallery, searcher.run.hides_names, out)
        note(f"The picture is {out}")
    return rows


def _images_of(query: Path) -> Dataset:
    return read_dataset(DataSettings(source=str(query)), labelled=False) if query.is_dir() else Dataset([Sample(query)])


def _rows(query: Path, result: Result) -> list[dict[str, Any]]:
    vote, share = result.votes[0] if result.votes else (None, None)
    shared = {"vote": vote, "vote_share": share, "unfamiliar": result.unfamiliar}
    return [
        {"query": str(query), "path": case.path, "label": case.label or None, "similarity": similarity}
        | shared
        | {"group": case.group or None, "columns": case.columns}
        | ({"probability": result.probabilities[case.label]} if result.probabilities else {})
        for case, similarity in result.neighbours
    ]
