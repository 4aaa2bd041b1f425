"""Reading `--priors`, which says how common each class is in the population that the predictions are for."""

from collections.abc import Mapping, Sequence

import numpy as np

from lookalike.data.labels import LabelKind
from lookalike.errors import LookalikeError, Message

Priors = str | Mapping[str, float] | None
"""The text `equal`, pairs such as `mel=0.02,bcc=0.05`, or a mapping from class names to their shares."""


def shares_of(
    priors: str | Mapping[str, float], usual: np.ndarray, classes: Sequence[str], kind: LabelKind
) -> np.ndarray:
    """Return the share (C,) of each class that `priors` asks for. Classes that it omits follow the `usual` shares."""
    if isinstance(priors, str) and priors.strip().casefold() == "equal":
        return kind.probabilities(np.zeros((1, len(classes))))[0]
    try:
        pairs = [pair.rpartition("=")[::2] for pair in priors.split(",")] if isinstance(priors, str) else priors.items()
        shares = [(str(name), float(value)) for name, value in pairs]
    except (AttributeError, TypeError, ValueError):
        shares = []
    if not shares or not all(name and 0 < value < 1 for name, value in shares):
        raise LookalikeError(
            Message(
                "--priors must be `equal`, or give classes a share above 0 and below 1, such as "
                f"{classes[0]}=0.05. Separate several classes with commas."
            )
        )
    given = {classes.index(kind.class_named(name, classes, "--priors")): value for name, value in shares}
    if len(given) < len(shares):
        raise LookalikeError(Message("--priors names a class twice. Give each class one share."))
    return kind.completed_priors(given, usual)
