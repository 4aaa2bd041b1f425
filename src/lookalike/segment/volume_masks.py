"""A volume's mask, slice by slice, as NIfTI in the volume's own geometry."""

import gzip
from itertools import islice
from pathlib import Path

import numpy as np

from lookalike.console import warn
from lookalike.data.batches import batch_size_for
from lookalike.data.cases.contents import open_case
from lookalike.data.cases.stack import CaseFiles
from lookalike.data.images.reader import UnreadableImage
from lookalike.errors import Message
from lookalike.segment.frames import at_size
from lookalike.segment.segmenter import Segmenter
from lookalike.storage.atomic import atomic_path


def write_volume_mask(segmenter: Segmenter, stack: CaseFiles, target: Path, probability: Path | None) -> float:
    """Returns its share of foreground. The time points of one grid lie along a fourth axis."""
    import nibabel

    contents = open_case(stack)
    volumes = [volume for _, volume in contents.volumes]
    grids = {(one.shape, None if one.affine is None else one.affine.round(3).tobytes()) for one in volumes}
    if len(grids) != 1 or sum(map(len, volumes)) != len(contents.parts):
        raise UnreadableImage(stack.path, "it is not one grey volume. Part its series with --case series")
    masks = [np.zeros((*volumes[0].shape, len(volumes)), np.uint8, order="F") for _ in range(1 + bool(probability))]
    images = ((number, one) for number, one in enumerate(contents.reduced(segmenter.views)) if one is not None)
    while batch := list(islice(images, batch_size_for(segmenter.views))):
        for (number, _), small in zip(batch, segmenter.probabilities([image for _, image in batch]), strict=True):
            volume, (turn, index) = volumes[0], divmod(number, len(volumes[0]))
            planes = [
                volume.as_shown(np.moveaxis(own[..., turn], volume.axis, 0)[volume.stored_index(index)])
                for own in masks
            ]
            values = at_size(small, planes[0].shape)
            for plane, own in zip(planes, (values > segmenter.threshold, np.rint(255 * values)), strict=False):
                plane[:] = own
    contents.warn_of_faults()
    if contents.faults:
        warn(Message("Its mask has a plane for each slice, but NIfTI spaces them evenly.", [stack.name]))
    for values, file in zip(masks, (target, probability), strict=False):
        assert file
        image = nibabel.Nifti1Image(values if len(volumes) > 1 else values[..., 0], volumes[0].affine)
        image.header.set_xyzt_units("mm" if volumes[0].affine is not None else None)
        with (
            atomic_path(file) as temporary,
            temporary.open("wb") as stream,
            gzip.GzipFile("", "wb", 1, stream) as packed,
        ):
            image.to_stream(packed)
    return float(masks[0].mean())
