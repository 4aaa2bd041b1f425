"""The requests and responses of the HTTP API. These classes also generate its description at /openapi.json."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, Json, NonNegativeInt

from lookalike.config.options import DEFAULT_LEVEL
from lookalike.data.views import Box
from lookalike.gallery.labelling import IfLabelled
from lookalike.io.raster import Window
from lookalike.io.slides import PixelBox
from lookalike.segment.accepted import Origin, RunLengths

MOST_NEIGHBOURS, DISPLAY_SIDE, LONGEST_SIDE = 200, 900, 2400
_FILTERS = "Filters such as sex=female, age>=50 or keywords~drusen."


class Asked(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Concept(Asked):
    name: str = Field(min_length=1, max_length=200)
    examples: list[str] = Field(description="The ids of cases that show the concept.")
    strength: float = Field(
        0.5, description="How far to move the search towards the concept (up to 1) or away from it (down to -1)."
    )


class Focus(Asked):
    weights: list[float] | None = Field(
        None, description="The weight of each subspace. Repeat the parameter once for each subspace."
    )
    appearance: float | None = Field(
        None, description="The share of the similarity, from 0 to 1, that comes from appearance and not from diagnosis."
    )
    box: list[float] | None = Field(
        None,
        description="The region of the query to search by: left, top, right, bottom, in pixels or as fractions up to "
        "1.",
    )
    finding: str | None = Field(
        None, description="Search by the regions of the query that are evidence for this finding."
    )
    mask: bool = Field(False, description="Search by what lies under the query's accepted or predicted mask.")
    gallery_masks: bool = Field(False, description="Rank the nearest cases again by what lies under their own masks.")
    more_like: list[str] = Field([], description="The ids of cases to move the search towards.")
    less_like: list[str] = Field([], description="The ids of cases to move the search away from.")
    concept: list[Json[Concept]] = Field(
        [], description='Concepts that steer the search, each as JSON with "name", "examples" and "strength".'
    )


class Why(Focus):
    number: int | None = Field(
        None, ge=0, description="For a case of many images, the image to explain, counted from 0."
    )
    query_number: int | None = Field(
        None, ge=0, description="For a query of many images, the image to explain, counted from 0."
    )


class WhyPredicted(Asked):
    name: str | None = Field(None, description="The class or finding to explain. A model of a number needs none.")
    number: int | None = Field(
        None, ge=0, description="For a case of many images, the image to explain, counted from 0."
    )


class Level(Asked):
    level: float = Field(
        DEFAULT_LEVEL,
        description="The share of each class's images for which the differential should hold the true class.",
    )


class Search(Focus, Level):
    k: int = Field(10, ge=1, le=MOST_NEIGHBOURS)
    where: list[str] = Field([], max_length=350, description=_FILTERS)
    exclude_group: str | None = None
    exclude_case: str | None = Field(None, description="A case to leave out, together with its group.")
    exclude_own_group: bool = Field(
        False, description="If the image is in the gallery, leave it and its group out of the results."
    )
    include_own_group: bool = Field(
        False, description="Let a gallery case find the other cases of its group, such as the tiles of its own slide."
    )
    one_per_group: bool = False
    each_class: bool = Field(False, description="Give the k nearest cases of each class in the differential.")
    per_class: int = Field(
        0,
        ge=0,
        le=20,
        description="Also return the prediction (`answer`), and this many cases of each likely class (`by_class`).",
    )


class Sorting(Asked):
    where: list[str] = Field([], max_length=350, description=_FILTERS)
    name: str = Field("", max_length=200, description="Keep only the cases whose file name contains this text.")
    edited: bool = Field(False, description="Keep only the cases whose label has been edited.")
    by: str | None = Field(None, description="Group the cases into one facet (shelf) for each value of this column.")
    clusters: int | None = Field(
        None, ge=2, le=50, description="Group the cases into this many clusters, in place of grouping by a column."
    )


class Listing(Sorting):
    ids: list[str] = Field([], max_length=200, description="List only the cases with these ids.")
    shelf: str | None = Field(None, description="List only the facet (shelf) with this key.")
    offset: int = Field(0, ge=0)
    limit: int = Field(20, ge=1, le=200, description="How many cases to return from each facet (shelf).")


class Shown(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    mask: bool = Field(False, description="Draw the accepted or else the predicted mask on the image.")
    window: Window | None = Field(
        None, description="The grey-level window: a centre and a width, or a name such as lung."
    )
    side: int = Field(
        DISPLAY_SIDE, ge=16, le=LONGEST_SIDE, description="The longest side of the returned picture, in pixels."
    )


class ShownCase(Shown):
    number: int | None = Field(None, description="For a case of many images, the image to show, counted from 0.")
    plane: Literal["axial", "coronal", "sagittal"] | None = Field(
        None, description="Show a cut in this plane through the volume that holds image `number`."
    )
    cut: int = Field(0, ge=0, description="With `plane`, the number of the cut, counted from 0.")


class Region(Asked):
    box: list[int] = Field(min_length=4, max_length=4, description="Left, top, right, bottom in full-size pixels.")
    side: int = Field(
        DISPLAY_SIDE, ge=16, le=LONGEST_SIDE, description="The longest side of the returned picture, in pixels."
    )
    number: int = Field(
        0, ge=0, description="For a case of several slides, the number of any tile on the wanted slide."
    )


class Tile(BaseModel):
    slide: str = Field(description="The id of the slide that the tile was cut from.")
    box: PixelBox


class CaseFacts(BaseModel):
    id: str
    label: str | None
    name: str | None
    group: str | None
    columns: dict[str, str]
    has_many_images: bool = False
    kind: Literal["image", "stack", "video", "slide"] = "image"
    tile: Tile | None = None


class Neighbour(CaseFacts):
    similarity: float
    best_image: int | None = Field(
        None, description="For a case of many images, the number of the image that matches the query best."
    )
    seconds: float | None = Field(None, description="For a video or a frame of one, the time of the matching frame.")
    best_image_title: str | None = Field(None, description="That image's name for people, such as `image 17`.")
    probability: float | None = Field(
        None, description="With `each_class`, the probability that the query has this case's class."
    )


class Vote(BaseModel):
    label: str
    share: float


class Frames(BaseModel):
    count: int = Field(description="How many frames, slices or tiles were scored.")
    shown_in: dict[str, list[int]] = Field(
        description="For each class found in the case, the numbers of the frames that show it, from 0."
    )
    unfamiliar: list[int] = Field(description="The frames that are unlike the training images.")
    shown_at: dict[str, list[list[float]]] | None = Field(
        None, description="For a video, the seconds of the first and the last frame of each run in `shown_in`."
    )
    unfamiliar_at: list[list[float]] | None = Field(None, description="The same seconds for the `unfamiliar` frames.")


class Decision(BaseModel):
    positive: bool = Field(
        description="Whether `score` reaches `threshold`. An unfamiliar image is positive if the threshold was "
        "chosen for a sensitivity, and otherwise negative."
    )
    score: float | None = Field(description="The probability of any of `classes`. It is null for an unfamiliar image.")
    threshold: float
    classes: list[str] = Field(description="The classes or findings that count as positive.")
    chosen_for: dict[str, float] = Field(description="The `sensitivity` or `specificity` that the threshold is for.")
    findings: list[str] | None = Field(
        description="The findings that reach their separate thresholds, if there are any."
    )


class Predicted(BaseModel):
    predicted: str | None = Field(
        description="The likeliest class, or all classes found in a clip, joined by |. It is null for an image that is "
        "unlike the training images."
    )
    probabilities: dict[str, float]
    differential: list[str] = Field(description="The classes that cannot be ruled out, the likeliest first.")
    unfamiliar: bool
    notes: list[str] = Field(description="Sentences on how the prediction was made and how far to trust it.")
    value: float | None = Field(None, description="The predicted number, for a model that learned one.")
    low: float | None = Field(None, description="The lower end of the number's interval, if the model has one.")
    high: float | None = Field(None, description="The upper end of the number's interval.")
    grade: float | None = Field(None, description="The expected grade, for a model of grades.")
    frames: Frames | None = Field(None, description="For a case of many images that was scored frame by frame.")
    operating_point: Decision | None = Field(None, description="The decision, if the model has an operating point.")


class Found(BaseModel):
    neighbours: list[Neighbour]
    votes: list[Vote] = Field(description="The share of the neighbours' vote for each label, the largest first.")
    unfamiliar: bool
    has_own_group: bool = Field(
        False,
        description="Whether a gallery case's own group was searched: on request, or since the gallery has no other.",
    )
    unknown_group: bool = Field(
        description="True if the gallery has no group named `exclude_group`, so that nothing was left out."
    )
    notes: list[str] = Field([], description="Sentences to show with the results, such as why there are no votes.")
    answer: Predicted | None = Field(
        None,
        description="The prediction, if `per_class` was given and the model can predict. Filters do not change it.",
    )
    by_class: dict[str, list[Neighbour]] = Field(
        {}, description="The nearest cases of each class in the prediction's differential."
    )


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
    findings: dict[str, Evidence] = Field(
        {}, description="For a model of several findings, the evidence for each finding in both images."
    )
    matches_a: list[list[tuple[int, float]]] = Field(
        description="For each grid cell of image a, row by row, the cells of image b that match it best."
    )
    matches_b: list[list[tuple[int, float]]]
    image: int | None = Field(
        None, description="For a case of many images, the number of the image that `map_b` belongs to."
    )
    query_image: int | None = Field(
        None, description="For a query of many images, the number of the image that `map_a` belongs to."
    )
    parts_a: list[float] | None = Field(
        None, description="For a case of many images, how much each image contributes to the similarity."
    )
    parts_b: list[float] | None = None
    refinements: dict[str, float] = Field(
        {},
        description="How much the more-like and less-like marks and each concept contribute. `whole_a` includes these "
        "amounts.",
    )
    from_preview: bool = Field(
        description="True if a case's original file is not available, so that its map was made from its preview and "
        "is approximate."
    )


class PredictionMap(BaseModel):
    map: list[list[float]] = Field(
        description="What each region adds to the class's log-odds, or to the predicted number."
    )
    box: Box
    image: int | None = Field(None, description="For a case of many images, the image that `map` belongs to.")
    parts: list[float] | None = Field(None, description="For a case of many images, how much each speaks for it.")
    from_preview: bool


class Subspace(BaseModel):
    name: str
    size: int
    weight: float


class Info(BaseModel):
    cases: int
    subspaces: list[Subspace]
    filters: dict[str, list[str] | None] = Field(description="Each column's values; null if there are very many.")
    class_names: dict[str, str] = Field({}, description="The full name of each label that has one.")
    label_kind: str = Field(
        "classes", description="The kind of label: classes, grades, numbers or findings. Findings are joined by |."
    )
    classes: list[str] = Field([], description="The classes that the model was trained on.")
    group_noun: str = Field("group", description="What a group of cases is, such as patient, lesion or slide.")
    most_upload_bytes: int
    has_masks: bool = Field(description="Whether the run has a segmenter or accepted masks.")
    ranges: dict[str, tuple[float, float]] = Field({}, description="The minimum and maximum of each numeric column.")
    hides_names: bool = False
    can_edit: bool = Field(False, description="Whether the server was started with --edit.")


class Condition(BaseModel):
    column: str
    sign: str
    value: str
    matching: list[str] = Field(description="For a filter with `=`, the column's values that the filter matches.")


class Scale(BaseModel):
    random: float | None = Field(description="The median similarity of two cases of different groups.")
    nearest: float | None = Field(
        description="The median similarity of a case and its nearest neighbour from another group."
    )


class Shelf(BaseModel):
    key: str = Field(
        description="A value of the column, or a cluster's number from 1. It is empty for the cases that have no value."
    )
    total: int
    cases: list[CaseFacts] = []


class Shelves(BaseModel):
    total: int = Field(
        description="How many cases pass the filters. A case with several findings is in several facets (shelves)."
    )
    shelves: list[Shelf]
    left_out: int = Field(description="How many smaller facets (shelves) were left out of the response.")


class Layout(Shelves):
    ids: list[str] = Field(
        description="The ids of the cases that pass the filters, or of a sample of them in a very large gallery."
    )
    x: list[float]
    y: list[float]
    shelf: list[int] = Field(
        description="Each case's index in `shelves`, or -1. A case in several facets is counted only in the smallest "
        "of "
        "them."
    )


class Tones(BaseModel):
    centre: float
    width: float
    low: float
    high: float
    presets: dict[str, tuple[float, float]] = Field(description="Named windows, if the image appears to be CT.")
    may_vary: bool = Field(False, description="Whether each image has its own window, and this is the middle one's.")


class Slide(BaseModel):
    id: str
    width: int
    height: int
    microns: float | None = Field(None, description="Micrometres per pixel at full size, if the slide states that.")
    boxes: list[PixelBox | None] = Field(description="Where each of the case's images lies on this slide.")


class Stack(BaseModel):
    """Images that a viewer steps through: consecutive images of a case, or the cuts through a volume in one plane."""

    name: str = Field(description="The sequence and the plane, such as `flair axial`. It may be empty.")
    noun: Literal["image", "slice", "section", "frame", "tile"]
    first: int = Field(description="The number of the first image or, for cuts, of the volume's first slice.")
    count: int
    plane: str | None = Field(None, description="For cuts, which are no images of the case, the `plane` to ask for.")


class Display(BaseModel):
    images: int = 1
    stacks: list[Stack] = []
    own_image: int | None = Field(
        None, description="For a case that is one frame of a video, its number among the video's `images`."
    )
    frame_rate: float | None = Field(None, description="For a video, how many of its `images` make one second.")
    titles: list[str] | None = Field(
        None, description="The name of each image, such as `coronal section 3`, for several planes or sequences."
    )
    tones: Tones | None = Field(
        None, description="The grey-level window in which the image is shown, if the image can be windowed."
    )
    slide: Slide | None = None


class NewLabel(Asked):
    ids: list[str]
    label: str = Field(
        description="A class, a grade, a number, or findings joined by |. An empty text removes the label."
    )
    present: bool | None = Field(
        None, description="Add (true) or remove (false) only this finding, and keep each case's other findings."
    )
    if_labelled: IfLabelled = Field(
        "replace",
        description="What to do if cases have another label: replace it, keep it, or refuse the edit with status 409.",
    )


class Edit(BaseModel):
    number: int
    count: int
    labels: list[str]
    time: str


class Change(BaseModel):
    case: CaseFacts
    old: str
    new: str


class EditInFull(Edit):
    cases: int = Field(description="How many of the gallery's cases the edit changed.")
    changes: list[Change] = Field(description="Some of those cases, with their labels before and after the edit.")


class Edits(BaseModel):
    total: int
    edits: list[EditInFull]


class Page(Asked):
    offset: int = Field(0, ge=0)
    limit: int = Field(20, ge=1, le=200)


class Labels(BaseModel):
    choices: list[str]
    unlabelled: int
    edited: int
    edits: int = Field(description="How many edits have not been undone.")
    history: list[Edit] = Field(description="The latest label edits that have not been undone.")


class Doubt(CaseFacts):
    suggested: str
    score: float


class ImageOfCase(Asked):
    number: int = Field(0, ge=0, description="For a case of many images, the image's number, counted from 0.")


class ImageInView(ImageOfCase):
    window: Window | None = Field(None, description="The grey-level window in which SAM is to see the image.")


class NewMask(RunLengths):
    structures: list[str] = Field(description="The names of the structures, or none for one unnamed foreground.")


class EditableMask(NewMask):
    colours: list[str]
    may_overlap: bool = Field(description="Whether a pixel may belong to several structures.")
    origin: Origin
    takes_prompts: bool = Field(description="Whether SAM is installed.")


_Fraction = Annotated[float, Field(ge=0, le=1)]


class Correction(RunLengths):
    """One structure's mask with a box and clicks, which are given as fractions of the image."""

    box: tuple[_Fraction, _Fraction, _Fraction, _Fraction] | None = None
    clicks: list[tuple[_Fraction, _Fraction, bool]] = Field(
        [], max_length=100, description="Each click's x and y, and whether it lies inside the object."
    )


class Carrying(RunLengths):
    """An object to carry into one more slice, as masks of one structure.

    `runs` holds the mask that this slice has so far, and the mask of the slice `start`. From the second step on, it
    also holds the object in the slice before, as the last step returned it.
    """

    runs: list[list[NonNegativeInt]] = Field(min_length=2, max_length=3)
    start: int = Field(ge=0, description="The number of the image on which the object was outlined.")
    box: tuple[_Fraction, _Fraction, _Fraction, _Fraction] | None = Field(
        None,
        description="Where the object lies on that image. It may be as small as a point. The piece with the most "
        "pixels in it is carried, and without a box the mask's largest piece.",
    )


class MaskEdit(BaseModel):
    number: int
    time: str
    case: CaseFacts | None = Field(description="It is null if the case is no longer in the gallery.")
    image: int


class MaskEdits(BaseModel):
    accepted: int = Field(description="How many images have an accepted mask.")
    total: int = Field(description="How many edits have not been undone.")
    edits: list[MaskEdit]


class DoubtsWanted(Asked):
    count: int = Field(12, ge=1, le=100)
    more: bool = Field(False, description="Check some more cases first, for a second or two.")


class DoubtfulMask(CaseFacts):
    doubt: float | None = Field(description="From 0 to 1. It is null if the run has no segmenter.")
    best_image: int | None = Field(description="For a case of many images, the number of the most doubtful image.")


class DoubtfulMasks(BaseModel):
    cases: list[DoubtfulMask]
    checked: int = Field(description="How many of the `total` cases without a true mask have been checked.")
    total: int


class Progress(BaseModel):
    indexed: int
    total: int
    is_filling: bool = Field(
        description="Whether images are still being added. All other routes wait until the gallery has its first cases."
    )
    has_failed: bool = Field(
        description="True if adding images to the gallery failed. The server's terminal shows the cause."
    )
