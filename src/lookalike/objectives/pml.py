"""pytorch-metric-learning's losses and miners, by name."""

import difflib
import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from lookalike.errors import LookalikeError
from lookalike.settings import Table

# Arguments that the data and the model decide, under each of their names.
_CLASS_COUNT = ("num_classes",)
_DIM = ("embedding_size", "in_features", "descriptors_dim", "l")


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
