"""What a DICOM scan's values measure, and the conversion of PET to standardised uptake values (SUV)."""

import re

from pydicom import Dataset

from lookalike.io.dicom.grey import first_number, tags_of_frame
from lookalike.io.grey_scales import Unit

_SECONDS_IN_A_DAY = 86_400
# Outside these ranges, a weight or a dose was entered in another unit or blanked by an anonymiser.
_KILOGRAMS, _BECQUERELS = (1, 400), (1e5, 1e11)
# RescaleType is free text. The other quantities are those of PS3.3 C.11.1.1.2, and concentrations such as "mg/ml".
_HOUNSFIELD = re.compile(r"\bH\.?U(\b|_)|HOUN")
_OTHER_QUANTITY = re.compile(r"\b(OD|EDW?|PCT|Z_?EFF|MGML)\b|[/%]")
_AIR = -1000


def unit_of(tags: Dataset, index: int) -> Unit:
    """Return the unit of a frame's values after rescaling, and after `uptake_factor` if the unit is SUV."""
    modality = tags.get("Modality")
    if modality == "PT":
        return "SUV" if uptake_factor(tags) else "activity"
    if modality != "CT":
        return "arbitrary" if modality in ("MR", "NM", "US") else "unknown"
    rescale = tags_of_frame(tags, index, "PixelValueTransformation")
    stated, intercept = str(rescale.get("RescaleType") or "HU").upper(), first_number(rescale, "RescaleIntercept") or 0
    if not (is_hounsfield := bool(_HOUNSFIELD.search(stated))) and _OTHER_QUANTITY.search(stated):
        return "arbitrary"
    # Whatever else it states, an original CT image is in HU (PS3.3 C.8.2.1), and so is one whose values start at air.
    is_hounsfield |= "ORIGINAL" in (tags.get("ImageType") or ()) or intercept <= _AIR
    # An export to 8 bits, or to unsigned values without an offset, cannot hold negative values and so may have lost
    # its calibration.
    can_be_negative = intercept or (tags.get("PixelRepresentation") and tags.get("BitsAllocated") != 8)
    return "HU" if is_hounsfield and can_be_negative else "unknown"


def uptake_factor(tags: Dataset) -> float | None:
    """Return the factor from a PET file's values to SUV by body weight, or None if the tags do not give it.

    SUV is the activity per millilitre, divided by the injected activity per gram of the patient. The injected activity
    must have decayed to the time that the values are corrected to.
    """
    if tags.get("Units") != "BQML":
        return 1 if tags.get("Units") == "GML" else None
    drug = (tags.get("RadiopharmaceuticalInformationSequence") or [Dataset()])[0]
    try:
        weight, dose = first_number(tags, "PatientWeight") or 0, first_number(drug, "RadionuclideTotalDose") or 0
        half_life = first_number(drug, "RadionuclideHalfLife") or 0
    except ValueError:
        return None
    is_plausible = _KILOGRAMS[0] <= weight <= _KILOGRAMS[1] and _BECQUERELS[0] <= dose <= _BECQUERELS[1]
    if not is_plausible:
        return None
    if tags.get("DecayCorrection") == "ADMIN":
        return 1000 * weight / dose
    injected = _seconds(
        drug.get("RadiopharmaceuticalStartTime") or str(drug.get("RadiopharmaceuticalStartDateTime"))[8:]
    )
    times = [time for name in ("SeriesTime", "AcquisitionTime") if (time := _seconds(tags.get(name))) is not None]
    # The tags' times have no date, so they serve only for nuclides that are scanned within a day.
    if tags.get("DecayCorrection") != "START" or injected is None or not times or not 0 < half_life < _SECONDS_IN_A_DAY:
        return None
    # A series that was processed later has a later SeriesTime. A dynamic scan may start just before the injection.
    delay = min((time - injected + 3600) % _SECONDS_IN_A_DAY - 3600 for time in times)
    return 1000 * weight / dose * 2 ** (delay / half_life) if delay < 10 * half_life else None


def _seconds(time: object) -> int | None:
    """Return the seconds since midnight of a DICOM time, or None if it is missing or malformed."""
    match = re.match(r"(\d\d):?(\d\d):?(\d\d)?", str(time or ""))
    return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3] or 0) if match else None
