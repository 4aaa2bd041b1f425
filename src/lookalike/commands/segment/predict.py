"""The `segment predict` command."""

from pathlib import Path

from lookalike.data.cases.stack import CaseKind
from lookalike.data.images.files import absolute
from lookalike.data.reading import read_image_or_dataset
from lookalike.planning.options import ColumnOptions
from lookalike.segment.mask_files import write_masks
from lookalike.segment.segmenter import Segmenter


def predict_masks(
    segmenter: Segmenter,
    data: Path,
    out: Path,
    columns: ColumnOptions,
    overlays: bool,
    probabilities: bool,
    overwrite: bool,
) -> list[dict[str, str | float]]:
    data, out = absolute(data), absolute(out)
    dataset = read_image_or_dataset(columns.data_settings(data), CaseKind())
    return write_masks(segmenter, dataset, data, out, overlays, probabilities, overwrite)
