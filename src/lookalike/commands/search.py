"""The `search` command."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lookalike.console import progress_bar, warn
from lookalike.data.batches import read_pictures
from lookalike.data.dataset import Dataset, Sample
from lookalike.data.images.files import absolute
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import some_of
from lookalike.gallery.search import Result, Searcher, SearchOptions


def search(searcher: Searcher, queries: Iterable[str | Path], options: SearchOptions) -> list[dict[str, Any]]:
    """One flat list, best first within each query. A folder stands for all its images."""
    if options.exclude_group and not searcher.groups_named(options.exclude_group):
        warn(f"The gallery has no group {options.exclude_group!r}, so nothing is left out.")
    rows, unfamiliar = [], []
    for query in map(absolute, queries):
        is_folder = query.is_dir()
        dataset = (
            read_dataset(DataSettings(source=str(query)), labelled=False) if is_folder else Dataset([Sample(query)])
        )
        with progress_bar("Searching", len(dataset)) as advance:
            paths = [sample.path for sample in dataset.samples]
            for batch in read_pictures(searcher.encoder.views, paths, dataset.skipped if is_folder else None):
                for picture in batch:
                    result = searcher.search(picture.reduced, picture.size, options)
                    rows += _rows(picture.path, result)
                    unfamiliar += [picture.path.name] * result.unfamiliar
                    advance(1)
        dataset.drop_skipped()
    if unfamiliar:
        warn(f"Unlike the gallery's images, so that the matches may mean little: {some_of(unfamiliar)}.")
    if not rows:
        warn("No case of the gallery passes the filters.")
    return rows


def _rows(query: Path, result: Result) -> list[dict[str, Any]]:
    vote, share = result.votes[0] if result.votes else (None, None)
    shared = {"vote": vote, "vote_share": share, "unfamiliar": result.unfamiliar}
    return [
        {"query": str(query), "path": case.path, "label": case.label or None, "similarity": similarity}
        | shared
        | {"group": case.group or None, "columns": case.columns}
        for case, similarity in result.neighbours
    ]
