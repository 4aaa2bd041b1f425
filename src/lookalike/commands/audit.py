"""The `audit` command."""

from pathlib import Path
from typing import Any

from lookalike.console import note
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Dataset, Sample
from lookalike.data.split_file import read_split
from lookalike.errors import LookalikeError
from lookalike.evaluation.audit import audit_cases
from lookalike.evaluation.run_evaluation import untrained_encoder
from lookalike.gallery.edited import EditedGallery
from lookalike.gallery.stale import renew_if_stale
from lookalike.gallery.store import Gallery
from lookalike.models.saving import open_encoder
from lookalike.planning.config import read_config
from lookalike.report.audit.page import PAGE, write_audit
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder, locked


def audit(run: RunFolder, cache: Cache, device: str | None) -> list[dict[str, Any]]:
    run.require_model()
    config, encoder = read_config(run.config), open_encoder(run.path, device)
    untrained = untrained_encoder(run, config, encoder.runtime.device)
    if Gallery.exists(run.gallery):
        renew_if_stale(run, encoder)
    # Held throughout, so that a patient who is withdrawn meanwhile cannot appear on the page.
    with locked(run.path):
        cases = sorted(EditedGallery(run, encoder.identity).cases(), key=lambda case: case.path)
        if not cases:
            raise LookalikeError(f"The gallery of {run.path} is empty. Fill it with `lookalike index`.")
        splits = {str(one.path): one.split for one in read_split(run.split).samples}
        samples = [
            Sample(Path(one.path), one.label, one.group, splits.get(one.path, ""), images=one.images) for one in cases
        ]
        dataset = Dataset(samples, kind=encoder.network.description.label_kind)
        found = audit_cases(dataset, untrained or encoder, cache)
        if config.start_from or not untrained:
            dataset.warn(
                "The features are a trained model's. If it learned some of these cases, their errors go unseen."
            )
        write_audit(found, run, ClassNames.read(run.model))
    note(f"The page is {run.audit / PAGE}, with {len(found.outliers):,} outliers too.")
    return [
        {"path": str(sample.path), "label": sample.label, "suggested": one.suggested, "score": one.score}
        for one, sample in ((one, found.samples[one.row]) for one in found.doubts)
    ]
