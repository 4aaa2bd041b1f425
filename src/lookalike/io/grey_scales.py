"""Choosing one grey scale for all slices of a scan.

The unit that a file states decides. The scale is guessed from the values only if the file states none.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from lookalike.io.raster import Curve, between

Unit = Literal["HU", "SUV", "activity", "grey level", "arbitrary", "unknown"]
"""What a scan's values measure.

`activity` is a PET scan that lacks the tags for standardised uptake values (SUV). `arbitrary` is a scan that is known
not to be in Hounsfield units (HU), such as an MR scan. `unknown` is a file that does not say, such as NIfTI.
"""
ScanRules = Literal["series", "file", "stated window", "0.2"]
"""How a model reads scans, so that a slice of a series looks like the images that the model learned from.

- `series`: all slices of a scan share one grey scale. This suits a model of cases.
- `file`: each DICOM slice has the grey levels that it has as a single file. This suits a model of single images.
- `stated window`: as `file` if the files state a window, and otherwise as `series`. This suits a bare backbone.
- `0.2`: the rules of releases up to 0.2.0, which the models of those releases keep.
"""

# The curve for CT, from Hounsfield units to grey levels. Soft tissue gets most of the levels, but lung and bone still
# show.
_CT_UNITS, _CT_GREY_LEVELS = (-1000, -160, 240, 1400), (0, 40, 215, 255)
_AIR, _LEAST_SHARE_OF_AIR = -1024, 0.02
_PERCENTILES, _LEAST_WHITE_OF_8_BITS = (0.5, 99.5), 64
# Mid-grey in PET is a little above the liver's uptake. Without SUV, a percentile of the body's values stands in for it.
_MID_GREY_SUV, _MID_GREY_PERCENTILE = 3, 95


@dataclass(frozen=True)
class GreyScale:
    curve: Curve
    range: tuple[float, float]
    """The range of values that the curve shows well, which a viewer offers as its first window."""


def grey_scale(unit: Unit, sample: Callable[[], np.ndarray], suv_factor: float = 1) -> GreyScale:
    """Return the grey scale for a scan. `sample` gives finite values from all over the scan, if they are needed.

    For the unit `SUV`, the values are multiples of it, and `suv_factor` converts them.
    """
    if unit == "HU":
        return GreyScale(_ct_curve, (_CT_UNITS[0], _CT_UNITS[-1]))
    if unit == "SUV":
        return _uptake_scale(_MID_GREY_SUV / suv_factor)
    if unit == "grey level":
        return _linear_scale(0, 255)
    values = sample()
    if unit == "activity" and len(body := values[values > max(0, values.mean() / 2)]):
        return _uptake_scale(float(np.percentile(body, _MID_GREY_PERCENTILE)))
    if unit == "unknown" and np.mean(np.abs(values - _AIR) < 100) > _LEAST_SHARE_OF_AIR:
        return grey_scale("HU", sample)
    if values.min() >= 0 and _LEAST_WHITE_OF_8_BITS <= values.max() <= 255 and not (values % 1).any():
        return _linear_scale(0, 255)
    low, high = np.percentile(values, _PERCENTILES).tolist()
    return _linear_scale(low, high) if high > low else _linear_scale(float(values.min()), float(values.max()))


def _linear_scale(low: float, high: float) -> GreyScale:
    return GreyScale(partial(between, low=low, high=high), (low, high))


def _ct_curve(units: np.ndarray) -> np.ndarray:
    return between(np.interp(units, _CT_UNITS, _CT_GREY_LEVELS), 0, 255)


def _uptake_scale(mid_grey: float) -> GreyScale:
    """Return a scale for PET that only approaches white, since a lesion's uptake can be many times the liver's."""
    return GreyScale(lambda uptake: between(1 - mid_grey / (uptake.clip(0) + mid_grey), 0, 1), (0, 4 * mid_grey))
