"""A run's working records of masks, which know an image by its digest and hold no file name."""

from collections.abc import Iterable, Set

from lookalike.storage.atomic import write_text
from lookalike.storage.run_folder import RunFolder


def write_learned_from(run: RunFolder, digests: Iterable[str]) -> None:
    """Record the cases whose true masks the run's segmenter learned from, so that none of them is scored."""
    if (lines := "".join(f"{digest}\n" for digest in sorted(digests))) or run.learned_masks.exists():
        write_text(run.learned_masks, lines)


def learned_from(run: RunFolder) -> set[str]:
    return set(run.learned_masks.read_text().split()) if run.learned_masks.exists() else set()


def forget_masks(run: RunFolder, digests: Set[str]) -> None:
    """Erase the cases with these digests from the run's records of masks."""
    write_learned_from(run, learned_from(run) - digests)
