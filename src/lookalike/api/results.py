"""Result types: lists and dictionaries as `--json` prints them, which also convert to DataFrames or draw plots."""

from collections.abc import Callable
from typing import Any, Self

from lookalike.explain import Explanation
from lookalike.prediction.answer import data_frame
from lookalike.prediction.evidence import Evidence


class Rows(list[dict[str, Any]]):
    """A list with one dictionary for each image or match."""

    def to_frame(self) -> Any:
        """Return the rows as a pandas DataFrame, in which each entry of a row's `columns` becomes a separate column."""
        rows = [{key: value for key, value in row.items() if key != "columns"} for row in self]
        kept = [row.get("columns", {}) for row in self]
        return data_frame(
            [
                row | {f"kept_{name}" if name in row else name: value for name, value in columns.items()}
                for row, columns in zip(rows, kept, strict=True)
            ]
        )


class Matches(Rows):
    """The rows of a search. A notebook shows them as a picture of the first few queries beside their matches."""

    def __init__(self, rows: list[dict[str, Any]], draw: Callable[[], bytes | None]) -> None:
        super().__init__(rows)
        self._draw = draw

    def _repr_png_(self) -> bytes | None:
        return self._draw()

    def __reduce__(self) -> tuple[type, tuple[list[dict[str, Any]]]]:
        """Copy or pickle only the rows, without the images and the open gallery that drawing needs."""
        return Rows, (list(self),)


class Scores(dict[str, Any]):
    """The dictionary of metrics that `evaluate` returns."""

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each `protocol`, `system` and `metric`.

        Each row has the metric's `value`, and the `low` and `high` ends of its 95% interval.
        """
        protocols = self["protocols"]
        search_metrics = protocols["against_each_other"]["model"]
        prediction_metrics = {
            name: value for name, value in self.items() if name not in search_metrics or name == "intervals"
        }
        if with_leaks := self.get("with_leaks"):
            protocols = protocols | {"with_leaks": {"model": with_leaks}}
        return data_frame(
            [
                {"protocol": protocol, "system": system, "metric": name, "value": value}
                | dict(zip(("low", "high"), metrics.get("intervals", {}).get(name, (None, None)), strict=True))
                for protocol, systems in (protocols | {"predict": {"model": prediction_metrics}}).items()
                for system, metrics in systems.items()
                for name, value in metrics.items()
                if isinstance(value, float)
            ]
        )


class Comparison(dict[str, Any]):
    """The dictionary of results that `compare` returns."""

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each `name`, `seed` and any `fold`, and a column for each metric."""
        folds = self.get("folds")
        return data_frame(
            [
                {"name": row["name"], "seed": seed}
                | ({"fold": place % folds + 1} if folds else {})
                | row["varied"]
                | {metric: values[place] for metric, values in row["values"].items()}
                for row in self["rows"]
                for place, seed in enumerate(row["seeds"] or [None] * (folds or 1))
            ]
        )


class _Drawn:
    """Makes a notebook show a result as a picture. A subclass names the result's dataclass as its last base."""

    _draw: Callable[[], bytes]

    @classmethod
    def of(cls, result: object, draw: Callable[[], bytes]) -> Self:
        drawn = cls(**vars(result))
        drawn._draw = draw
        return drawn

    def _repr_png_(self) -> bytes:
        return self._draw()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Copy or pickle the plain result, without the images that drawing needs."""
        return type(self).__bases__[-1], tuple(value for name, value in vars(self).items() if name != "_draw")


class DrawnExplanation(_Drawn, Explanation):
    """An explanation that a notebook shows as a picture."""


class DrawnEvidence(_Drawn, Evidence):
    """The evidence for each class, which a notebook shows as a picture."""
