"""Results as the lists and dictionaries that `--json` prints, which also become DataFrames and draw themselves."""

from collections.abc import Callable
from typing import Any

from lookalike.errors import LookalikeError
from lookalike.explain import Explanation


def _frame(rows: list[dict[str, Any]]) -> Any:
    try:
        import pandas
    except ImportError as error:
        raise LookalikeError("to_frame() needs pandas. Install it with: pip install pandas") from error
    return pandas.DataFrame(rows)


class Rows(list[dict[str, Any]]):
    """One dictionary for each image or match."""

    def to_frame(self) -> Any:
        """A pandas DataFrame, in which the kept `columns` are columns of their own."""
        rows = [{key: value for key, value in row.items() if key != "columns"} for row in self]
        kept = [row.get("columns", {}) for row in self]
        return _frame(
            [
                row | {f"kept_{name}" if name in row else name: value for name, value in own.items()}
                for row, own in zip(rows, kept, strict=True)
            ]
        )


class Matches(Rows):
    """In a notebook, the first queries are drawn beside their cases."""

    def __init__(self, rows: list[dict[str, Any]], draw: Callable[[], bytes | None]) -> None:
        super().__init__(rows)
        self._draw = draw

    def _repr_png_(self) -> bytes | None:
        return self._draw()

    def __reduce__(self) -> tuple[type, tuple[list[dict[str, Any]]]]:
        """A copy is the rows alone, without the images and the open gallery."""
        return Rows, (list(self),)


class Scores(dict[str, Any]):
    """The metrics of `evaluate`."""

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each `protocol`, `system` and `metric`: its `value`, `low` and `high`."""
        protocols = self["protocols"]
        scored = protocols["against_each_other"]["model"]
        answers = {name: value for name, value in self.items() if name not in scored or name == "intervals"}
        if whole := self.get("with_leaks"):
            protocols = protocols | {"with_leaks": {"model": whole}}
        return _frame(
            [
                {"protocol": protocol, "system": system, "metric": name, "value": value}
                | dict(zip(("low", "high"), own.get("intervals", {}).get(name, (None, None)), strict=True))
                for protocol, systems in (protocols | {"predict": {"model": answers}}).items()
                for system, own in systems.items()
                for name, value in own.items()
                if isinstance(value, float)
            ]
        )


class Comparison(dict[str, Any]):
    """The result of `compare`."""

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each `name`, `seed` and any `fold`, and a column for each metric."""
        folds = self.get("folds")
        return _frame(
            [
                {"name": row["name"], "seed": seed}
                | ({"fold": place % folds + 1} if folds else {})
                | row["varied"]
                | {metric: values[place] for metric, values in row["values"].items()}
                for row in self["rows"]
                for place, seed in enumerate(row["seeds"] or [None] * (folds or 1))
            ]
        )


class DrawnExplanation(Explanation):
    _draw: Callable[[], bytes]

    @classmethod
    def of(cls, why: Explanation, draw: Callable[[], bytes]) -> "DrawnExplanation":
        drawn = cls(**vars(why))
        drawn._draw = draw
        return drawn

    def _repr_png_(self) -> bytes:
        return self._draw()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """A copy holds no image."""
        return Explanation, tuple(value for name, value in vars(self).items() if name != "_draw")
