"""Where the data are and how to read them."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from lookalike.data.cases import CaseKind
from lookalike.data.labels import LabelKind
from lookalike.data.labels.grades import checked_grades
from lookalike.settings import Settings, Table

PATH_SETTINGS = ("source", "images", "join", "split_from")
_RANGES = {"tile_size": (16, 2048), "microns_per_pixel": (0.01, 100)}


class DataSettings(Settings):
    source: str
    label: str | None = None
    findings: bool | None = None
    """Whether a label is a set of findings. Left out, the table shows it."""
    label_separator: str | None = Field(None, min_length=1)
    uncertain: Literal["unknown", "absent", "present"] | None = None
    blank: Literal["unknown", "absent"] | None = None
    grades: tuple[str, ...] | None = None
    case: str | None = None
    tile_size: int | None = None
    microns_per_pixel: float | None = None
    whole_slides: bool | None = None
    """Whether a slide is one case, and not many tiles. Left out, it is if labels are needed."""
    group: str | None = None
    """A column, a DICOM tag such as PatientID, or none. Left out, the groups are found."""
    group_pattern: str | None = None
    find_groups: bool | None = None
    """Whether to look for groups beyond those that are named. Left out, yes. Runs before 0.3 did not."""
    same_patients: bool | None = None
    """For other data: whether an id that the run also has means the same patient. Left out, the evidence decides."""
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
    """Apart from the training seed, so that runs with different seeds share one split."""
    validation_folds: int = Field(5, ge=0, le=20)
    """For data with too few labels for a validation split. With fewer than 2, those are refused."""
    test_fold: tuple[PositiveInt, PositiveInt] | None = None
    """Such as (2, 5): test on the second of five folds of all images, whatever split was given."""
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
            tile_size=self.tile_size,
            microns_per_pixel=self.microns_per_pixel,
            whole=bool(self.whole_slides),
        )

    def for_model(self, kind: LabelKind, cases: CaseKind) -> "DataSettings":
        """So that labels are read as a model's findings, even where each row has only one, and slides are cut alike."""
        own = kind.cell_settings() | {"whole_slides": cases.whole} | cases.model_dump(exclude={"by", "whole"})
        return self.model_copy(
            update={key: value for key, value in own.items() if value and getattr(self, key) is None}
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
    """For other data, without the settings that only serve to repeat a run from before 0.3 on its own data."""
    if data.get("find_groups") is not False:
        return data
    return {key: value for key, value in data.items() if key != "find_groups" and (key, value) != ("case", "none")}
