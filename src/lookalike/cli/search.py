"""The commands that find cases and explain a match, in the terminal or on a web page."""

import os
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Unpack

from cyclopts import Parameter

import lookalike
from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_table
from lookalike.config.options import DEFAULT_LEVEL, DEFAULT_UPLOAD_MB, BrowseOptions
from lookalike.console import note, warn
from lookalike.errors import LookalikeError
from lookalike.report.tables import Cell, TextTable


def search(
    run: arg.Run,
    image: Annotated[list[Path], Parameter(help="The query images, or folders of query images.", negative="")],
    /,
    *,
    k: Annotated[int, Parameter(name="-k")] = 10,
    where: arg.Texts = None,
    exclude_group: str | None = None,
    one_per_group: arg.Flag = False,
    appearance: arg.Appearance = None,
    weights: str | None = None,
    box: str | None = None,
    mask: str | None = None,
    gallery_masks: str | None = None,
    finding: str | None = None,
    more_like: arg.MoreLike = None,
    less_like: arg.LessLike = None,
    concepts: arg.Concepts = None,
    exact: arg.Flag = False,
    exclude_own_group: arg.Flag = False,
    each_class: arg.Flag = False,
    level: arg.Level = DEFAULT_LEVEL,
    out: Annotated[
        Path | None,
        Parameter(
            name=["--out", "-o"], help="A .png, .jpg, .pdf or .svg file in which to draw each query beside its matches."
        ),
    ] = None,
    overwrite: arg.Overwrite = False,
    device: arg.Device = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Find the most similar cases in a run's gallery.

    Parameters
    ----------
    k
        The number of cases to find for each query.
    where
        A filter on the label, the group or a kept column, such as sex=female, label!=nv, 'age>=50' or
        'day<2021-03-04'. With ~, as in 'keywords~drusen', the cell must contain the text. Repeat the flag to give
        several.
    exclude_group
        The id of a patient or lesion whose cases are left out of the results.
    one_per_group
        Show only the most similar case of each group.
    weights
        How much each subspace counts in the similarity, such as 1,0,2.
    box
        Search with only this rectangle of the query: left,top,right,bottom, in pixels or as fractions from 0 to 1.
    mask
        Search with only what lies under the query's mask: a mask's file, a folder with a mask for each query, or auto
        for the mask that was accepted on the page or else the segmenter's.
    gallery_masks
        Rank the nearest cases again by what lies under their own masks: a folder of masks, or auto.
    finding
        Search with only the regions of the query that are evidence of this finding. To return only cases that have
        the finding, add --where label=NAME.
    exact
        Compare the query with every case, instead of using the approximate index of a large gallery.
    exclude_own_group
        If a query is itself in the gallery, leave it and the other cases of its group out of the results.
    each_class
        Show the nearest cases of each class that `predict` cannot rule out for the query.
    """
    arg.import_plugins(plugins)
    shares = None if weights is None else arg.parse_numbers(weights, "--weights")
    corners = None if box is None else arg.parse_numbers(box, "--box")
    model = lookalike.load(run, device=device)
    rows = model.search(
        image,
        k,
        where=where or (),
        exclude_group=exclude_group,
        one_per_group=one_per_group,
        appearance=appearance,
        weights=shares,
        box=corners,
        mask=mask,
        gallery_masks=gallery_masks,
        finding=finding,
        exact=exact,
        exclude_own_group=exclude_own_group,
        each_class=each_class,
        level=level,
        out=out,
        overwrite=overwrite,
        **arg.refinement(more_like, less_like, concepts),
    )
    if json:
        print_json(rows)
        return
    for query, group in groupby(rows, key=lambda row: row["query"]):
        first, *_ = matches = list(group)
        vote = f": {first['vote_share']:.0%} of the labelled neighbours are {first['vote']}" if first["vote"] else ""
        title = f"{query}{vote}{' (unlike the gallery)' if first['unfamiliar'] else ''}"
        lines = [
            [_case_cell(row), f"{row['similarity']:.4f}", _label_cell(row), row["group"], *row["columns"].values()]
            for row in matches
        ]
        header = ["Case", "Similarity", "Label", "Group", *first["columns"]]
        print_table(TextTable(title, header, [[Cell(text or "") for text in line] for line in lines]))


def explain(
    run: arg.Run,
    a: arg.Picture,
    b: Annotated[
        Path | None,
        Parameter(help="The image or case to compare the first with. Leave it out to explain the first's prediction."),
    ] = None,
    /,
    *,
    out: Annotated[
        Path | None,
        Parameter(
            name=["--out", "-o"],
            help="A .png, .jpg, .pdf or .svg file for the maps, or a .nii.gz file for a volume's map.",
        ),
    ] = None,
    classes: arg.Names = None,
    number: int | None = None,
    appearance: arg.Appearance = None,
    more_like: arg.MoreLike = None,
    less_like: arg.LessLike = None,
    concepts: arg.Concepts = None,
    overwrite: arg.Overwrite = False,
    device: arg.Device = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Show why two images are alike, or why one image gets its prediction, with maps of what each region contributes.

    Parameters
    ----------
    classes
        With one image: the classes or findings to map, separated by spaces. By default all are mapped.
    number
        With one case: the frame, slice or tile to map, counted from 1. The default is the one that speaks most for the
        first class, and a volume then gets a 3-D map too.
    """
    from lookalike.explain import peak_in_words

    if b is None and (appearance is not None or more_like or less_like or concepts):
        raise LookalikeError(
            "--appearance, --more-like, --less-like and --concept change a similarity, not a prediction. Give a second "
            "image, or leave them out."
        )
    if b is not None and (classes or number is not None):
        raise LookalikeError("--classes and --number are for explaining a prediction. Give only one image.")
    arg.import_plugins(plugins)
    model, refinement = lookalike.load(run, device=device), arg.refinement(more_like, less_like, concepts)
    if b is None:
        index = None if number is None else number - 1
        evidence = model.evidence(a, classes=classes or (), number=index, out=out, overwrite=overwrite)
        _print_evidence(evidence, out, json)
        return
    explanation = model.explain(a, b, out=out, overwrite=overwrite, appearance=appearance, **refinement)
    if json:
        print_json(explanation.as_json())
    else:
        shares = ", ".join(
            f"{share:.4f} from {name}"
            for name, share in zip(explanation.subspace_names, explanation.subspaces, strict=True)
        )
        print(f"Similarity {explanation.similarity:.4f}" + (f": {shares}." if len(explanation.subspaces) > 1 else "."))
        if refined := ", ".join(f"{share:.4f} from {name}" for name, share in explanation.refinements.items()):
            print(f"The example images that steer the query contribute to this similarity: {refined}.")
        for which, peak in (("First", explanation.peak_a), ("Second", explanation.peak_b)):
            if peak:
                print(f"{which} volume: {peak_in_words(peak)}")
        print(f"The maps are in {out}" if out else "To see the maps, add -o why.png.")


def _print_evidence(evidence: "lookalike.Evidence", out: Path | None, json: bool) -> None:
    from lookalike.explain import peak_in_words

    for text in evidence.notes:
        note(text)
    if evidence.unfamiliar:
        warn("The image is unlike the training images, so it gets no prediction, and its maps are not to be trusted.")
    if json:
        print_json(evidence.as_json())
        return
    if evidence.image:
        print(f"The 2-D maps are of {evidence.image['title']} (--number {evidence.image['number'] + 1}).")
    if not evidence.unfamiliar:
        rows = zip(evidence.classes, evidence.probabilities, evidence.log_odds, evidence.whole, strict=True)
        lines = [
            [
                Cell(name, is_text=True),
                Cell(f"{share:.1%}"),
                *(Cell(f"{value:+.2f}") for value in (total, total - whole, whole)),
            ]
            for name, share, total, whole in rows
        ]
        header = ["Class or finding", "Probability", "Log-odds", "From the map", "From no region"]
        print_table(TextTable("The evidence for the prediction", header, lines))
        print("A class's log-odds are its mean against each other class, and a finding's are against its absence.")
    for name, peak in zip(evidence.classes[:1], evidence.peaks, strict=False):
        print(f"The 3-D map for {name} adds up to {peak['total']:+.2f}. {peak_in_words(peak, 'evidence')}")
    print(f"The maps are in {out}" if out else "To see the maps, add -o why.png.")


@arg.with_flags
def serve(
    run: Annotated[
        Path,
        Parameter(
            help="The folder of a run. To browse images without a run, give a folder of images or a table, which "
            "need no labels."
        ),
    ],
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: Annotated[str | None, Parameter(env_var="LOOKALIKE_TOKEN")] = None,
    hide_names: arg.Flag = False,
    edit: arg.Flag = False,
    max_upload_mb: float = DEFAULT_UPLOAD_MB,
    cache_dir: Annotated[
        Path | None,
        Parameter(
            help="The cache that holds the gallery when you serve a folder or a table. LOOKALIKE_CACHE can also set it."
        ),
    ] = None,
    device: arg.Device = None,
    plugins: arg.Plugins = None,
    **options: Unpack[BrowseOptions],
) -> None:
    """Serve the web page for searching and browsing, and its HTTP API.

    Parameters
    ----------
    host
        The address to listen on. By default only this machine can connect.
    port
        The port to listen on. With 0, any free port is used.
    token
        A secret that every client must send. By default a token is generated and printed as part of the address.
    hide_names
        Keep file names and group ids out of the page and the API.
    edit
        Allow labelling cases on the page. The edits go to a log in the run, and none of your files is changed.
    max_upload_mb
        The size in MB of the largest upload to accept. All uploads together use at most twice this much memory.
    """
    from lookalike.server.serving import serve

    if token and token != os.environ.get("LOOKALIKE_TOKEN"):
        warn("Other users of this machine can read --token in the list of processes. Set LOOKALIKE_TOKEN instead.")
    arg.import_plugins(plugins)
    serve(run, host, port, token, hide_names, edit, max_upload_mb, device, cache_dir, options)


def _case_cell(row: dict[str, Any]) -> str:
    """Format a match's path for the table. For a case of several images, add the image that matches best."""
    if "seconds" in row:
        return f"{row['video']} at {row['seconds']:.10g} s"
    if not row.get("parts"):
        return row["path"]
    best = row["parts"][0]
    file = "" if best["path"] == row["path"] else f", {Path(best['path']).name}"
    return f"{row['path']} (best: {best['title']}{file})"


def _label_cell(row: dict[str, Any]) -> str | None:
    """Format a match's label for the table. With --each-class, add the query's probability of that class."""
    if "probability" not in row:
        return row["label"]
    which = f"{row['found_for']} is " * (row["found_for"] != row["label"])
    return f"{row['label']} ({which}{row['probability']:.1%} likely)"
