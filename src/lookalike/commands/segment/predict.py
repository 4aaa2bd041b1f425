"""The `segment predict` command."""

from pathlib import Path

from lookalike.data.dataset import Dataset, Sample
from lookalike.data.images.files import absolute, is_image
from lookalike.data.reading import read_dataset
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
    if data.is_file() and is_image(data):
        dataset = Dataset([Sample(data)])
    else:
        dataset = read_dataset(columns.data_settings(data), labelled=False)
    return write_masks(segmenter, dataset, data, out, overlays, probabilities, overwrite)
