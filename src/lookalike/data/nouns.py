"""What reports call a case, its images and its group, and how they count them: "89 stacks of 648 slices from 18
patients".
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lookalike.errors import counted

if TYPE_CHECKING:
    from lookalike.data.dataset import Case

# The words that are looked for in the title of the --case column, each with the word for one image of such a case.
_CASE_WORDS = dict.fromkeys(("stack", "volume", "scan"), "slice") | dict.fromkeys(("video", "clip"), "frame")
_CASE_WORDS |= {"slide": "tile", "series": "image", "study": "image"}
_PLURALS = {"series": "series", "study": "studies"}


def _plural(noun: str) -> str:
    return _PLURALS.get(noun, f"{noun}s")


@dataclass(frozen=True)
class Nouns:
    """The words for one case, for one of its images and for one group."""

    case: str = "image"
    image: str = "image"
    group: str = "group"

    @classmethod
    def of(cls, cases: "Sequence[Case]", joined_by: str | None, grouped_by: str) -> "Nouns":
        """Choose the words from what the cases hold, from the value of --case, and from the source of the groups.

        Where these leave any doubt, the words are the general ones: case, image and group.
        """
        # A case without an id forms a group alone, and such a group is not known to be a whole patient.
        group = group_noun(grouped_by) if all(case.group for case in cases) else "group"
        kinds = {_case_and_image(case, joined_by or "") for case in cases}
        return cls(*(kinds.pop() if len(kinds) == 1 else ("case", "image")), group)

    @property
    def cases(self) -> str:
        return _plural(self.case)

    @property
    def a_case(self) -> str:
        return "an image" if self.case == "image" else f"a {self.case}"

    @property
    def images(self) -> str:
        return _plural(self.image)

    @property
    def groups(self) -> str:
        return _plural(self.group)

    def reword(self, text: str) -> str:
        """Replace the word "image" with the word for a case, in a fixed text that holds nothing that a user wrote."""
        words = {"an image": self.a_case, "images": self.cases, "image": self.case}
        words |= {old.capitalize(): new.capitalize() for old, new in words.items()}
        return re.sub(rf"\b({'|'.join(words)})\b", lambda found: words[found[0]], text)

    def count(self, counts: Mapping[str, int], adjective: str = "") -> str:
        """Return the result of `counts_of` as words, such as "89 test stacks of 648 slices from 18 patients"."""
        text = counted(counts["cases"], f"{adjective} {self.case}".strip(), f"{adjective} {self.cases}".strip())
        if self.case != "image" and "images" in counts:
            text += f" of {counted(counts['images'], self.image)}"
        if "groups" in counts and self.group != self.case:
            text += f" from {counted(counts['groups'], self.group, self.groups)}"
        return text


def nouns_of(metrics: Mapping[str, Any]) -> Nouns:
    """Return the words for the cases that these metrics were computed on. `score` knows only images."""
    return Nouns(**metrics.get("nouns", {}))


def counts_of(cases: "Sequence[Case]", images: int | None = None) -> dict[str, int]:
    """Return the number of `cases`, of their `groups` if any has one, and of their `images` if that is given."""
    groups = {case.group for case in cases} - {""}
    counts = {"cases": len(cases)} | ({} if images is None else {"images": images})
    return counts | ({"groups": len(groups) + sum(not case.group for case in cases)} if groups else {})


def group_noun(grouped_by: str) -> str:
    """Return the word for a group that came from this source, such as "patient", or "group" if that is in doubt."""
    from lookalike.data.tables.ids import PATIENT, hash_kind_of_title

    if ", then " in grouped_by:
        return "group"
    title = re.sub(r"^(the column|DICOM's|the) ", "", grouped_by).casefold()
    if (kind := hash_kind_of_title(title)) == PATIENT:
        return "animal" if re.search("animal|mouse", title) else "patient"
    words = (word for word in ("lesion", "slide", "video") if re.fullmatch(rf"{word}[\W_]*(id)?", title))
    return kind or next(words, "group")


def _case_and_image(case: "Case", joined_by: str) -> tuple[str, str]:
    from lookalike.io.reader import VOLUME_SUFFIXES  # Imported late, since `--help` must not load NumPy.

    if not case.images:
        return "image", "image"
    if word := next((word for word in re.findall("[a-z]+", joined_by.casefold()) if word in _CASE_WORDS), None):
        return word, _CASE_WORDS[word]
    if joined_by:
        return "case", "image"
    if case.path.name.casefold().endswith(VOLUME_SUFFIXES):
        return "volume", "slice"
    return ("slide", "tile") if getattr(case.input, "tiling", None) else ("case", "image")
