"""The `share` command, which writes a copy of a run that names no file, patient or place on disk."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lookalike.api.files import predictor_to_pass_on
from lookalike.api.opening import ensure_graph
from lookalike.config.ancestors import data_settings_of
from lookalike.config.request import request_for_model
from lookalike.config.settings import write_config
from lookalike.console import warn
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Dataset
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split, write_split
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.evaluation.reliability import useless_model_notes
from lookalike.gallery.edited import EditedGallery
from lookalike.gallery.hard_links import require_hard_links
from lookalike.gallery.sharing import checked_classes, copy_gallery, with_columns
from lookalike.gallery.stale import renew_if_stale
from lookalike.inference.encoder import Encoder
from lookalike.prediction.predictor import Predictor
from lookalike.segment.prediction import ensure_segmenter_graph, read_segmenter_description
from lookalike.settings import updated
from lookalike.storage.atomic import atomic_path, replacing_folder, scratch_folder
from lookalike.storage.manifest import Manifest
from lookalike.storage.run_folder import CACHE_RECORD, LOCK, RunFolder, locked
from lookalike.storage.shared_cases import number_cases

# Only these files of `model/` and `segmenter/` are copied, since anything else there was put there by a user.
_MODEL_FILES = ("model.json", "segmenter.json", "weights.safetensors", "graph.json", "graph.onnx")
_PIXEL_WARNING = (
    "The previews show the images' pixels, including any name, date or id that is burnt into them. Look through the "
    "copy with `lookalike serve` before you pass it on, or leave the previews out with --no-previews."
)


@dataclass(frozen=True)
class SharedCopy:
    """What `share` has written."""

    path: str
    cases: int
    labels: list[str]
    """The classes that the copy names, in its model or in its gallery."""
    columns: list[str]
    previews: bool
    key: str
    """The path of the owner's table that maps the copy's case numbers back to files."""


def share(
    run: RunFolder, encoder: Encoder, out: Path, columns: Sequence[str], previews: bool, overwrite: bool
) -> SharedCopy:
    """Write a copy of the run's model and gallery to `out`, in which each case is known only by a random number."""
    run.require_model()
    _check_target(run, target := RunFolder(out.resolve()), overwrite)
    renew_if_stale(run, encoder)
    if not ensure_graph(run.path) or (run.segmenter.exists() and not ensure_segmenter_graph(run)):
        warn("A network of this run cannot be stored as a graph, so the copy needs the full install, with PyTorch.")
    model = encoder.description
    # The lock is held throughout, so that a patient who is withdrawn meanwhile cannot end up in the copy.
    with locked(run.path, wait=True):
        gallery = EditedGallery(run, encoder.identity)
        gallery.refuse_during_removal()
        if not (cases := with_columns(gallery, gallery.cases(), columns)):
            raise LookalikeError(f"The gallery of {run.path} is empty. Fill it with `lookalike index`.")
        labels = checked_classes(cases, read_split(run.split).cases, model, data_settings_of(run.path).label)
        predictor = predictor_to_pass_on(run, encoder, "The copy will search, but not predict.")
        kept = list(cases[0].columns)
        require_hard_links(run.path)
        numbers = number_cases(run, [(case.path, case.digest, case.group) for case in cases])
        numbered = dict(zip(numbers, cases, strict=True))
        # The copy is built inside the run, because LanceDB cannot write to the file system of most USB drives.
        with scratch_folder(run.gallery) as scratch:
            copy = RunFolder(scratch)
            _write_records(run, copy, encoder, predictor, kept)
            # The user's table of full names may list other labels too.
            if names := ClassNames(ClassNames.read(run.model).of(labels).items()):
                names.write(copy.model)
            copy_gallery(gallery, encoder, numbered, copy.gallery, previews)
            _check_target(run, target, overwrite)
            with replacing_folder(target.path) as temporary:
                for file in [path for path in scratch.rglob("*") if path.is_file()]:
                    with atomic_path(temporary / file.relative_to(scratch)) as moved:
                        shutil.move(file, moved, shutil.copyfile)
    if sequences := model.views.sequences:
        warn(
            f"The model names these sequences as the files do, so check that they name nobody: {', '.join(sequences)}."
        )
    if run.segmenter.exists() and (structures := read_segmenter_description(run.segmenter).structures):
        names_of_structures = ", ".join(structure.name for structure in structures)
        warn(f"The segmenter names these structures, so check that they name nobody: {names_of_structures}.")
    if previews:
        warn(_PIXEL_WARNING)
    return SharedCopy(str(out), len(cases), model.label_kind.in_order(labels), kept, previews, str(run.shared_cases))


def _check_target(run: RunFolder, target: RunFolder, overwrite: bool) -> None:
    """Raise an error unless the copy may be written to `target`. Only an earlier copy is ever replaced."""
    if target.path.is_relative_to(run.path.resolve()) or run.path.resolve().is_relative_to(target.path):
        raise LookalikeError(f"The copy must lie apart from the run {run.path}. Choose another -o.")
    if not target.path.exists() or (target.path.is_dir() and not any(target.path.iterdir())):
        return
    if not (target.marker.exists() and target.read_manifest().is_shared_copy):
        raise LookalikeError(f"{target.path} already exists, and is not a shared copy. Give -o a new folder.")
    if not overwrite:
        raise LookalikeError(f"{target.path} already exists. Choose another -o, or pass --overwrite.")
    edits = {target.label_edits.name, target.mask_edits.name}
    ours = {entry.name for entry in vars(target).values()} - edits | {LOCK, CACHE_RECORD}
    if added := sorted(entry.name for entry in target.path.iterdir() if entry.name not in ours):
        raise LookalikeError(
            f"Replacing {target.path} would delete labels, masks or files that were added to it: {some_of(added)}. "
            "Move them away, or choose another -o."
        )


def _write_records(
    run: RunFolder, copy: RunFolder, encoder: Encoder, predictor: Predictor | None, columns: list[str]
) -> None:
    """Write everything of the copy but its gallery.

    The settings are made anew from the model's description, since the run's settings hold paths.
    """
    model = encoder.description
    data = DataSettings(source=".", case=model.cases.by, keep_columns=columns, **model.label_kind.data_settings())
    cautions = list(map(Message, useless_model_notes(run, predictor))) if predictor else []
    copy.write_manifest(Manifest(is_shared_copy=True, warnings=cautions))
    config = request_for_model(model, data)
    # A request makes its source absolute, which would store the owner's working folder.
    write_config(copy.config, updated(config, data=updated(config.data, source=".")))
    write_split(copy.split, Dataset([]))
    for file in (folder / name for folder in (run.model, run.segmenter) for name in _MODEL_FILES):
        if file.exists():
            with atomic_path(copy.path / file.relative_to(run.path)) as temporary:
                shutil.copyfile(file, temporary)
    if predictor:
        _shuffled(predictor).write(copy.predictor, encoder.identity)


def _shuffled(predictor: Predictor) -> Predictor:
    """Return the predictor with its results on the validation images, which follow the data's order, shuffled."""
    rng, held_out = np.random.default_rng(), predictor.held_out

    def renumbered(groups: np.ndarray) -> np.ndarray:
        return rng.permutation(groups.max(initial=0) + 1)[groups]

    if held_out is not None:
        order = rng.permutation(len(held_out.groups))
        shuffled = {name: values[order] for name, values in vars(held_out).items()}
        held_out = replace(held_out, **shuffled | {"groups": renumbered(shuffled["groups"])})
    order, groups = rng.permutation(len(predictor.scores)), predictor.score_groups
    return replace(
        predictor,
        scores=predictor.scores[order],
        score_labels=predictor.score_labels[order],
        score_groups=None if groups is None else renumbered(groups[order]),
        held_out=held_out,
    )
