"""Making a command start and end sooner. These settings affect the whole process, so only the command makes them."""

import atexit
import gc
import sys
from contextlib import suppress
from typing import Any

_COMMANDS_THAT_OPEN_A_GALLERY = ("search", "predict", "labels", "index", "remove", "relocate", "audit", "share")


def prepare_process(arguments: list[str]) -> None:
    _spare_full_collections()
    if len(arguments) > 1 and arguments[0] in _COMMANDS_THAT_OPEN_A_GALLERY and "--help" not in arguments:
        _build_validators_on_first_use()
        _keep_arrow_from_loading_pandas()


def _spare_full_collections() -> None:
    """Make full garbage collections rare, and skip the collection at exit.

    A full collection visits every object that PyTorch and LanceDB define, which costs seconds during their import and
    again at exit.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def _build_validators_on_first_use() -> None:
    """Switch on pydantic's `defer_build` for all models.

    Otherwise two fifths of LanceDB's import go to building validators for a web client that is never used here.
    """
    with suppress(ImportError):  # pydantic has no public way to change a default.
        from pydantic._internal._config import config_defaults

        config_defaults["defer_build"] = True


def _keep_arrow_from_loading_pandas() -> None:
    """Let Arrow find no pandas when it first looks. It remembers that, and looks again only if it must have pandas.

    Arrow would otherwise import pandas, only to ask whether a list is one of its types.
    """
    import pyarrow

    sys.meta_path.insert(0, _WithoutPandas)
    try:
        pyarrow.array([0])
    finally:
        sys.meta_path.remove(_WithoutPandas)


class _WithoutPandas:
    @staticmethod
    def find_spec(name: str, *_: Any, **__: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)
