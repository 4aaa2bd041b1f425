"""A run's working records of masks, which know an image by its digest and hold no file name."""

from collections.abc import Iterable, Set

from lookalike.storage.atomic import write_text
from lookalike.storage.cache import MASK_EDITS
from lookalike.storage.label_log import LabelLog
from lookalike.storage.run_folder import RunFolder


class MaskLog(LabelLog):
    """The log of the masks that users have accepted. An edit's label is the mask as text, and its key a `mask_key`."""

    _FILE, _KIND, _NOUN = MASK_EDITS, "mask edits", "masks"

    def _case_of(self, key: str) -> str:
        return split_mask_key(key)[0]


def mask_key(digest: str, number: int) -> str:
    """Return the key of one image of a case. A single image has the number 0."""
    return f"{digest}/{number}"


def split_mask_key(key: str) -> tuple[str, int]:
    digest, _, number = key.partition("/")
    return digest, int(number)


def write_learned_from(run: RunFolder, digests: Iterable[str]) -> None:
    """Record the cases whose true masks the run's segmenter learned from, so that none of them is scored."""
    if (lines := "".join(f"{digest}\n" for digest in sorted(digests))) or run.learned_masks.exists():
        write_text(run.learned_masks, lines)


def learned_from(run: RunFolder) -> set[str]:
    return set(run.learned_masks.read_text().split()) if run.learned_masks.exists() else set()


def forget_masks(run: RunFolder, digests: Set[str]) -> None:
    """Erase the cases with these digests from the run's records of masks."""
    MaskLog(run.path).forget(digests)
    write_learned_from(run, learned_from(run) - digests)
