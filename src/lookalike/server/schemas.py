"""What the HTTP API takes and returns. These classes also make its description at /openapi.json."""

from pydantic import BaseModel, ConfigDict, Field, Json

from lookalike.config.options import DEFAULT_LEVEL
from lookalike.data.views import Box
from lookalike.io.raster import Window
from lookalike.io.slides import PixelBox

MOST_NEIGHBOURS, DISPLAY_SIDE, LONGEST_SIDE = 200, 900, 2400
_FILTERS = "Filters such as sex=female or age>=50."


class Asked(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Concept(Asked):
    name: str = Field(min_length=1, max_length=200)
    examples: list[str] = Field(description="The ids of cases that show it.")
    strength: float = Field(0.5, description="From -1, away from it, to 1.")


class Focus(Asked):
    weights: list[float] | None = Field(None, description="How much each subspace counts; repeat it for each.")
    appearance: float | None = Field(None, description="The share of the similarity, 0 to 1, that is looks.")
    box: list[float] | None = Field(None, description="Left, top, right, bottom, in pixels or as fractions up to 1.")
    finding: str | None = Field(None, description="Search by the regions that speak for this finding.")
    more_like: list[str] = Field([], description="The ids of cases to move the search towards.")
    less_like: list[str] = Field([], description="The ids of cases to move it away from.")
    concept: list[Json[Concept]] = Field([], description='Each as JSON, with "name", "examples" and "strength".')


class Why(Focus):
    number: int | None = Field(None, ge=0, description="Of a case of many images, the one to map, from 0.")
    query_number: int | None = Field(None, ge=0, description="The same for a query that is such a case.")


class Level(Asked):
    level: float = Field(DEFAULT_LEVEL, description="How often the differential holds the true class, for each class.")


class Search(Focus, Level):
    k: int = Field(10, ge=1, le=MOST_NEIGHBOURS)
    where: list[str] = Field([], max_length=350, description=_FILTERS)
    exclude_group: str | None = None
    exclude_case: str | None = Field(None, description="A case to leave out, together with its group.")
    exclude_own_group: bool = Field(False, description="If the image is in the gallery, leave it out with its group.")
    one_per_group: bool = False
    each_class: bool = Field(False, description="Give the k nearest cases of each class in the differential.")
    per_class: int = Field(0, ge=0, le=20, description="Also give the `answer`, with that many cases in `by_class`.")


class Sorting(Asked):
    where: list[str] = Field([], max_length=350, description=_FILTERS)
    name: str = Field("", max_length=200, description="A part of the file's name.")
    by: str | None = Field(None, description="The column whose values are the shelves.")
    clusters: int | None = Field(None, ge=2, le=50, description="Or the number of clusters that are.")


class Listing(Sorting):
    ids: list[str] = Field([], max_length=200, description="Only these cases.")
    shelf: str | None = Field(None, description="Only the shelf with this key.")
    offset: int = Field(0, ge=0)
    limit: int = Field(20, ge=1, le=200, description="How many cases of each shelf.")


class Shown(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    mask: bool = Field(False, description="Draw the predicted mask on the image.")
    window: Window | None = Field(None, description="A centre and a width, or a name such as lung.")
    side: int = Field(DISPLAY_SIDE, ge=16, le=LONGEST_SIDE, description="The most pixels along a side.")


class ShownCase(Shown):
    number: int | None = Field(None, description="Of a case of many images, the one to show, from 0.")


class Region(Asked):
    box: list[int] = Field(min_length=4, max_length=4, description="Left, top, right, bottom in full-size pixels.")
    side: int = Field(DISPLAY_SIDE, ge=16, le=LONGEST_SIDE, description="The most pixels along a side.")
    number: int = Field(0, ge=0, description="For a case of several slides, a tile of the one that is meant.")


class Tile(BaseModel):
    slide: str = Field(description="The same for all tiles of one slide.")
    box: PixelBox


class CaseFacts(BaseModel):
    id: str
    label: str | None
    name: str | None
    group: str | None
    columns: dict[str, str]
    has_many_images: bool = False
    tile: Tile | None = None


class Neighbour(CaseFacts):
    similarity: float
    best_image: int | None = Field(
        None, description="For a case of many images, the number of the one that matches best."
    )
    probability: float | None = Field(None, description="With `each_class`, that of the case's class for the query.")


class Vote(BaseModel):
    label: str
    share: float


class Frames(BaseModel):
    count: int = Field(description="How many frames, slices or tiles were scored.")
    shown_in: dict[str, list[int]] = Field(description="For each class that is shown, its frames' numbers, from 0.")
    unfamiliar: list[int] = Field(description="The frames that are unlike the training images.")


class Predicted(BaseModel):
    predicted: str | None = Field(
        description="The likeliest class, or those that a clip shows, joined by bars; null for an unfamiliar image."
    )
    probabilities: dict[str, float]
    differential: list[str] = Field(description="The classes that cannot be ruled out, the likeliest first.")
    unfamiliar: bool
    notes: list[str] = Field(description="What the answer rests on.")
    grade: float | None = Field(None, description="The expected grade, for a model of grades.")
    frames: Frames | None = Field(None, description="For a case of many images that was scored frame by frame.")


class Found(BaseModel):
    neighbours: list[Neighbour]
    votes: list[Vote] = Field(description="The winner first.")
    unfamiliar: bool
    unknown_group: bool = Field(description="The gallery has no group `exclude_group`, so nothing was left out.")
    notes: list[str] = Field([], description="Sentences to show with the results, such as why there are no votes.")
    answer: Predicted | None = Field(None, description="With `per_class`, if the model predicts. No filter changes it.")
    by_class: dict[str, list[Neighbour]] = Field({}, description="The nearest of each class in its differential.")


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
    query_image: int | None = Field(None, description="The same for `map_a`.")
    parts_a: list[float] | None = Field(None, description="For a case of many images, each one's share.")
    parts_b: list[float] | None = None
    refinements: dict[str, float] = Field({}, description="The share of the marks and of each concept, in `whole_a`.")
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
    ranges: dict[str, tuple[float, float]] = Field({}, description="The least and the most of each column of numbers.")
    hides_names: bool = False
    can_edit: bool = Field(False, description="Whether the server was started with --edit.")


class Condition(BaseModel):
    column: str
    sign: str
    value: str
    matching: list[str] = Field(description="For `=`, the column's choices that it names.")


class Scale(BaseModel):
    random: float | None = Field(description="The median similarity of two cases of different groups.")
    nearest: float | None = Field(description="That of a case and its nearest of another group.")


class Shelf(BaseModel):
    key: str = Field(description="A value of the column, or a cluster's number from 1. Empty for cases without one.")
    total: int
    cases: list[CaseFacts] = []


class Shelves(BaseModel):
    total: int = Field(description="How many cases pass. One with several findings is on several shelves.")
    shelves: list[Shelf]
    left_out: int = Field(description="How many smaller shelves there are besides.")


class Layout(Shelves):
    ids: list[str] = Field(description="Those that pass; in a very large gallery, a sample.")
    x: list[float]
    y: list[float]
    shelf: list[int] = Field(description="Each one's place in `shelves`, or -1. Here it counts on its smallest alone.")


class Tones(BaseModel):
    centre: float
    width: float
    low: float
    high: float
    presets: dict[str, tuple[float, float]] = Field(description="Named windows, if the values look like CT's.")


class Slide(BaseModel):
    id: str
    width: int
    height: int
    boxes: list[PixelBox | None] = Field(description="Where each of the case's images lies on this slide.")


class Display(BaseModel):
    images: int = 1
    tones: Tones | None = Field(None, description="For an image that takes a window, the one it is shown in.")
    slide: Slide | None = None


class NewLabel(Asked):
    ids: list[str]
    label: str = Field(description="A class, a grade, or findings joined by bars. Empty takes the label away.")
    present: bool | None = Field(None, description="Add or take only this finding, and keep each case's others.")


class Edit(BaseModel):
    number: int
    count: int
    labels: list[str]
    time: str


class Labels(BaseModel):
    choices: list[str]
    unlabelled: int
    edited: int
    history: list[Edit] = Field(description="The latest edits that stand.")


class Doubt(CaseFacts):
    suggested: str
    score: float


class Progress(BaseModel):
    indexed: int
    total: int
    is_filling: bool = Field(description="Until the first cases are in, all other routes wait.")
    has_failed: bool = Field(description="The filling stopped early. The terminal says why.")
