"""What the HTTP API takes and returns. These classes also make its description at /openapi.json."""

from pydantic import BaseModel, ConfigDict, Field

from lookalike.data.views import Box
from lookalike.planning.options import DEFAULT_LEVEL

MOST_NEIGHBOURS = 200


class Focus(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    weights: list[float] | None = Field(None, description="How much each subspace counts; repeat it for each.")
    appearance: float | None = Field(None, description="The share of the similarity, 0 to 1, that is looks.")
    box: list[float] | None = Field(None, description="Left, top, right, bottom, in pixels or as fractions up to 1.")
    finding: str | None = Field(None, description="Search by the regions that speak for this finding.")


class Level(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    level: float = Field(DEFAULT_LEVEL, description="How often the differential holds the true class, for each class.")


class Search(Focus, Level):
    k: int = Field(10, ge=1, le=MOST_NEIGHBOURS)
    where: list[str] = Field([], max_length=50, description="Filters such as sex=female or age>=50.")
    exclude_group: str | None = None
    exclude_case: str | None = Field(None, description="A case to leave out, together with its group.")
    exclude_own_group: bool = Field(False, description="If the image is in the gallery, leave it out with its group.")
    one_per_group: bool = False
    each_class: bool = Field(False, description="Give the k nearest cases of each class in the differential.")


class CaseFacts(BaseModel):
    id: str
    label: str | None
    name: str | None
    group: str | None
    columns: dict[str, str]


class Neighbour(CaseFacts):
    similarity: float
    best_image: int | None = Field(
        None, description="For a case of many images, the number of the one that matches best."
    )
    probability: float | None = Field(None, description="With `each_class`, that of the case's class for the query.")


class Vote(BaseModel):
    label: str
    share: float


class Found(BaseModel):
    neighbours: list[Neighbour]
    votes: list[Vote] = Field(description="The winner first.")
    unfamiliar: bool
    unknown_group: bool = Field(description="The gallery has no group `exclude_group`, so nothing was left out.")
    notes: list[str] = Field([], description="What `each_class` rests on, or that `exclude_own_group` found no group.")


class Predicted(BaseModel):
    predicted: str | None = Field(description="The likeliest class; null for an unfamiliar image.")
    probabilities: dict[str, float]
    differential: list[str] = Field(description="The classes that cannot be ruled out, the likeliest first.")
    unfamiliar: bool
    notes: list[str] = Field(description="What the answer rests on.")
    grade: float | None = Field(None, description="The expected grade, for a model of grades.")


class Pair(BaseModel):
    a: Box
    b: Box
    share: float


class Evidence(BaseModel):
    probability_a: float | None
    probability_b: float | None
    map_a: list[list[float]] = Field(description="What each region adds to the finding's log-odds.")
    map_b: list[list[float]]


class Explained(BaseModel):
    similarity: float
    subspaces: list[float]
    subspace_names: list[str]
    map_a: list[list[list[float]]]
    map_b: list[list[list[float]]]
    whole_a: float
    whole_b: float
    box_a: Box
    box_b: Box
    pairs: list[Pair]
    findings: dict[str, Evidence] = Field({}, description="For a model of several findings.")
    matches_a: list[list[tuple[int, float]]] = Field(description="For each cell of a, row by row, b's best cells.")
    matches_b: list[list[tuple[int, float]]]
    image: int | None = Field(None, description="For a case of many images, the one that `map_b` is of.")
    from_preview: bool = Field(description="The case's file is gone or changed, so the numbers are approximate.")


class Subspace(BaseModel):
    name: str
    size: int
    weight: float


class Info(BaseModel):
    cases: int
    subspaces: list[Subspace]
    filters: dict[str, list[str] | None] = Field(description="Each column's values; null if there are very many.")
    class_names: dict[str, str] = Field({}, description="The full name of each label that has one.")
    label_kind: str = Field("classes", description="classes, grades or findings. Those of a case are joined by bars.")
    classes: list[str] = Field([], description="Those that the model learned.")
    most_upload_bytes: int
    has_masks: bool = Field(description="Whether the run has a segmenter.")


class Point(BaseModel):
    id: str
    label: str | None
    x: float
    y: float


class Progress(BaseModel):
    indexed: int
    total: int
    is_filling: bool = Field(description="Until the first cases are in, all other routes wait.")
    has_failed: bool = Field(description="The filling stopped early. The terminal says why.")
