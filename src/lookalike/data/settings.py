"""The settings that say where the data are and how to read them."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from lookalike.data.cases import CUTTING_SETTINGS, CaseKind
from lookalike.data.labels import LabelKind
from lookalike.data.labels.grades import checked_grades
from lookalike.io.grey_scales import ScanRules
from lookalike.settings import Settings, Table

PATH_SETTINGS = ("source", "images", "join", "split_from")
CELL_SETTINGS = ("findings", "label_separator", "uncertain", "blank", "numbers")
"""The settings that say how the cells of a table's labels are parsed."""
_RANGES = {
    "tile_size": (16, 2048),
    "microns_per_pixel": (0.01, 100),
    "slide_microns": (0.01, 100),
    "frames_per_second": (0.001, 1000),
}


class DataSettings(Settings):
    """The `data` section of a run's settings: where the data are, and how to read, group and split them."""

    source: str
    label: str | None = None
    findings: bool | None = None
    """Whether each label is a set of findings. If None, this is detected from the table's labels."""
    label_separator: str | None = Field(None, min_length=1)
    uncertain: Literal["unknown", "absent", "present"] | None = None
    blank: Literal["unknown", "absent"] | None = None
    grades: tuple[str, ...] | None = None
    numbers: bool | None = None
    """Whether each label is a quantity, such as an age. If None, a column of many different numbers is refused."""
    case: str | None = None
    tile_size: int | None = None
    microns_per_pixel: float | None = None
    slide_microns: float | None = None
    frames_per_second: float | None = None
    whole_slides: bool | None = None
    """Whether a slide or an unlabelled video is one case, or each of its tiles or frames is.

    If None, they stay whole when labels are needed.
    """
    scan_rules: ScanRules | None = None
    """How scans are read. If None, that depends on whether the data are cases. Runs made before 0.3 have "0.2"."""
    group: str | None = None
    """The source of the groups: a column, a DICOM tag such as PatientID, or "none". If None, the groups are detected.
    """
    group_pattern: str | None = None
    find_groups: bool | None = None
    """Whether to detect groups beyond those that the user named. None means yes. Runs made before 0.3 have False."""
    same_patients: bool | None = None
    """When a run is scored on other data: whether an id that occurs in both means one patient.

    If None, this is judged from the ids, folders and shared pictures.
    """
    split: str | None = None
    image_column: str | None = None
    images: str | None = None
    join: str | None = None
    join_on: str | None = None
    split_from: str | None = None
    keep_columns: list[str] = Field(default_factory=list)
    folder_labels: bool | None = None
    hide_names: bool = False
    unseen_classes: bool = False
    split_seed: NonNegativeInt = 0
    """The seed of the split. It is separate from the training seed, so that differently seeded runs share a split."""
    validation_folds: int = Field(5, ge=0, le=20)
    """The number of cross-validation folds for data with too few labels for a validation split.

    With 0 or 1, such data are refused.
    """
    test_fold: tuple[PositiveInt, PositiveInt] | None = None
    """The fold to test on, and the number of folds. (2, 5) divides all images into five folds and tests on the second,
    ignoring any given split.
    """
    synthetic: bool = False

    @property
    def ignores_given_split(self) -> bool:
        return (self.split or "").casefold() == "none"

    @property
    def has_no_groups(self) -> bool:
        return (self.group or "").strip().casefold() == "none"

    @property
    def has_no_cases(self) -> bool:
        return (self.case or "").strip().casefold() == "none"

    @property
    def finds_groups(self) -> bool:
        return self.find_groups is not False and not self.has_no_groups

    @property
    def asks_for_findings(self) -> bool:
        return bool(self.findings or self.label_separator or self.uncertain or self.blank)

    @property
    def case_kind(self) -> CaseKind:
        return CaseKind(
            by=None if self.has_no_cases else self.case,
            whole=bool(self.whole_slides),
            scan_rules=self.scan_rules,
            **{name: getattr(self, name) for name in CUTTING_SETTINGS},
        )

    def for_model(self, kind: LabelKind, cases: CaseKind) -> "DataSettings":
        """Return these settings with a model's way of reading labels and cutting slides filled in where they are unset.

        For a model of findings, labels are then read as findings even if each row of the table has only one.
        """
        of_model = kind.cell_settings() | {"whole_slides": cases.whole} | cases.model_dump(exclude={"by", "whole"})
        return self.model_copy(
            update={key: value for key, value in of_model.items() if value and getattr(self, key) is None}
        )

    @field_validator(*_RANGES)
    @classmethod
    def _check_range(cls, value: float | None, info: ValidationInfo) -> float | None:
        low, high = _RANGES[str(info.field_name)]
        if value is not None and not low <= value <= high:
            raise ValueError(f"it must lie between {low:g} and {high:g}")
        return value

    @field_validator("grades", mode="before")
    @classmethod
    def _check_grades(cls, grades: Any) -> Any:
        return None if grades is None else checked_grades(grades if isinstance(grades, Iterable) else [grades])

    @field_validator("keep_columns", mode="before")
    @classmethod
    def _accept_commas(cls, names: Any) -> Any:
        texts = [names] if isinstance(names, str) else names
        return [name.strip() for text in texts for name in str(text).split(",") if name.strip()]


def with_todays_defaults(data: Table) -> Table:
    """Return a run's data settings in the form that suits new data.

    A run from before 0.3 has `find_groups = false`, `case = "none"` and `scan_rules = "0.2"` only so that its own data
    are read as they were. Those settings are dropped.
    """
    data = {key: value for key, value in data.items() if (key, value) != ("scan_rules", "0.2")}
    if data.get("find_groups") is not False:
        return data
    return {key: value for key, value in data.items() if key != "find_groups" and (key, value) != ("case", "none")}
