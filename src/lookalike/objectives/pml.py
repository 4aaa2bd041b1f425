"""Finding the losses and miners of pytorch-metric-learning by name, and building them."""

import difflib
import inspect
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lookalike.data.sampling import BatchSettings
from lookalike.errors import LookalikeError, some_of
from lookalike.settings import Table

# The names under which the library's classes take the number of classes and the size of the embedding.
_CLASS_COUNT = ("num_classes",)
_DIM = ("embedding_size", "in_features", "descriptors_dim", "l")
# These classes infer an image's role from its position in the batch, which is wrong for class-balanced batches.
_ASSUMED_LAYOUTS = {
    "EmbeddingsAlreadyPackagedAsTriplets": "assumes that every three consecutive images of a batch form a triplet",
    "InstanceLoss": "assumes that the k-th image of a batch is the target for all images of the batch's k-th class",
}
# In version 2.9 this loss confuses the number of classes with the number of images per class. It is therefore correct
# only for batches in which the two numbers are equal.
_SQUARE_ONLY = "SmoothAPLoss"


def find(kind: str, name: str, built_in_names: Iterable[str]) -> type[nn.Module]:
    """Return the class of pytorch-metric-learning's loss or miner with the given name.

    Upper and lower case, hyphens and the suffix are ignored, so `multi-similarity` finds `MultiSimilarityLoss`.
    """
    from pytorch_metric_learning import losses, miners

    known: dict[str, Any] = {
        key: value for key, value in vars(losses if kind == "loss" else miners).items() if inspect.isclass(value)
    }
    wanted = name.replace("-", "").replace("_", "").casefold()
    for key, value in known.items():
        if wanted in (key.casefold(), key.casefold().removesuffix(kind)):
            return value
    close = difflib.get_close_matches(name, known)
    raise LookalikeError(
        f"Unknown {kind} {name!r}. Choose from {', '.join(built_in_names)}, or name one of pytorch-metric-learning's, "
        f"such as {' or '.join(close) or 'MultiSimilarity' + kind.title()}."
    )


def depends_on_size(kind: type[nn.Module]) -> bool:
    """Return whether a loss or miner class must be told the size of the embedding when it is built."""
    return any(name in _DIM for name in _arguments(kind))


def build(kind: type[nn.Module], table: Table, class_count: int, dim: int) -> nn.Module:
    if assumed := _ASSUMED_LAYOUTS.get(kind.__name__):
        raise LookalikeError(
            f"{kind.__name__} {assumed}, but lookalike's batches are not laid out like that. Choose another loss or "
            "miner."
        )
    arguments = _arguments(kind)
    given: dict[str, Any] = {name: class_count for name in _CLASS_COUNT if name in arguments}
    given |= {name: dim for name in _DIM if name in arguments}
    given |= {key: value for key, value in table.items() if key != "name"}
    try:
        return kind(**given)
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise LookalikeError(
            f"Cannot build {kind.__name__}: {error}. Its options are: {', '.join(arguments)}."
        ) from error


def check_batches(loss: nn.Module, batch: BatchSettings, class_count: int) -> None:
    """Raise an error if the batch settings can never give a batch that the loss handles correctly."""
    classes = min(class_count, batch.classes)
    if type(loss).__name__ == _SQUARE_ONLY and classes**2 != batch.size:
        raise _not_square(f"these batches have {batch.size} images of at most {classes} classes", classes)


def check_batch(loss: nn.Module, labels: Tensor) -> None:
    """Raise an error if the loss would handle this particular batch incorrectly.

    That can happen despite valid settings, because a large class may be drawn several times for one batch, and a
    cluster may lack some classes.
    """
    if type(loss).__name__ == _SQUARE_ONLY:
        runs, classes = labels.unique_consecutive(return_counts=True)[1].tolist(), len(labels.unique())
        if runs != [classes] * classes:
            raise _not_square(
                f"a batch has {classes} classes, in consecutive blocks of {some_of(runs)} images", classes
            )


def _not_square(problem: str, classes: int) -> LookalikeError:
    side = min(max(classes, 2), 8)
    return LookalikeError(
        f"{_SQUARE_ONLY} is only correct when a batch has as many classes as images of each, but {problem}. Set "
        f"batch.classes = {side}, batch.per_class = {side} and batch.class_power = 0, or choose FastAPLoss."
    )


def _arguments(kind: type) -> list[str]:
    """Return the names of a class's constructor arguments, including those that it passes on to its parent classes."""
    names: list[str] = []
    for parent in kind.__mro__:
        if "__init__" in vars(parent) and parent.__module__.startswith("pytorch_metric_learning"):
            parameters = inspect.signature(vars(parent)["__init__"]).parameters.values()
            names += [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD and p.name != "self"]
            if not any(p.kind == p.VAR_KEYWORD for p in parameters):
                break
    return list(dict.fromkeys(names))
