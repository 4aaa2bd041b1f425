"""pytorch-metric-learning's losses and miners, by name."""

import difflib
import inspect
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from lookalike.data.sampling import BatchSettings
from lookalike.errors import LookalikeError, some_of
from lookalike.settings import Table

# Arguments that the data and the model decide, under each of their names.
_CLASS_COUNT = ("num_classes",)
_DIM = ("embedding_size", "in_features", "descriptors_dim", "l")
# These take a row's place in the batch for its role, which no class-balanced batch bears out.
_ASSUMED_LAYOUTS = {
    "EmbeddingsAlreadyPackagedAsTriplets": "takes every three images of a batch for a triplet",
    "InstanceLoss": "takes the k-th image of a batch for the one to match by all images of its k-th class",
}
# In 2.9 it mixes up the number of classes with the images of each, and cuts the batch into runs of that length.
_SQUARE_ONLY = "SmoothAPLoss"


def find(kind: str, name: str, own_names: Iterable[str]) -> type[nn.Module]:
    """The loss or miner of that name. Case, hyphens and the ending do not matter: `multi-similarity` is enough."""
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
        f"Unknown {kind} {name!r}. Choose from {', '.join(own_names)}, or name one of pytorch-metric-learning's, "
        f"such as {' or '.join(close) or 'MultiSimilarity' + kind.title()}."
    )


def depends_on_size(kind: type[nn.Module]) -> bool:
    return any(name in _DIM for name in _arguments(kind))


def build(kind: type[nn.Module], table: Table, class_count: int, dim: int) -> nn.Module:
    if assumed := _ASSUMED_LAYOUTS.get(kind.__name__):
        raise LookalikeError(f"{kind.__name__} {assumed}, but batches are not laid out like that. Choose another.")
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
    """Refuse settings under which no batch can suit the loss."""
    classes = min(class_count, batch.classes)
    if type(loss).__name__ == _SQUARE_ONLY and classes**2 != batch.size:
        raise _not_square(f"these batches have {batch.size} images of at most {classes} classes", classes)


def check_batch(loss: nn.Module, labels: Tensor) -> None:
    """Sound settings are not enough: a large class takes several slots, and a cluster may lack some classes."""
    if type(loss).__name__ == _SQUARE_ONLY:
        runs, classes = labels.unique_consecutive(return_counts=True)[1].tolist(), len(labels.unique())
        if runs != [classes] * classes:
            raise _not_square(f"a batch has {classes} classes in runs of {some_of(runs)} images", classes)


def _not_square(found: str, classes: int) -> LookalikeError:
    side = min(max(classes, 2), 8)
    return LookalikeError(
        f"{_SQUARE_ONLY} is only right when a batch has as many classes as images of each, but {found}. Set "
        f"batch.classes = {side}, batch.per_class = {side} and batch.class_power = 0, or choose FastAPLoss."
    )


def _arguments(kind: type) -> list[str]:
    """Those of its parents too, since many classes pass theirs on."""
    names: list[str] = []
    for parent in kind.__mro__:
        if "__init__" in vars(parent) and parent.__module__.startswith("pytorch_metric_learning"):
            parameters = inspect.signature(vars(parent)["__init__"]).parameters.values()
            names += [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD and p.name != "self"]
            if not any(p.kind == p.VAR_KEYWORD for p in parameters):
                break
    return list(dict.fromkeys(names))
