"""The rows of a comparison."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lookalike.errors import LookalikeError
from lookalike.planning.config import read_toml
from lookalike.planning.methods import METHODS
from lookalike.planning.options import SETTING_KEYS, UNTRAINED
from lookalike.settings import Table, flatten, merge, nest

_SHARED = (
    "data.",
    "seed",
    "backbone.pretrained",
    "views.image_size",
    "budget.minutes",
    "budget.epochs",
    "budget.steps",
    "budget.round_steps",
)


@dataclass(frozen=True)
class Sweep:
    key: str
    values: list[Any]
    only: str | None = None
    """The one method or variant that it applies to."""

    @classmethod
    def of(cls, target: str, values: Iterable[Any]) -> "Sweep":
        """`target` is a setting, such as `dim` or `dcml:subspaces`."""
        only, _, key = target.rpartition(":")
        listed = [str(one) if isinstance(one, Path) else one for one in values]
        if not key.strip() or not listed or isinstance(values, str):
            raise LookalikeError(f"--vary needs key=value,value such as dim=64,128, not {target!r} alone.")
        return cls(key.strip(), listed, only or None)


@dataclass(frozen=True)
class Variant:
    family: str
    """A method's name, or a name from the variants file."""
    varied: dict[str, Any]
    overrides: Table

    @property
    def name(self) -> str:
        return " ".join([self.family, *(f"{key}={value}" for key, value in self.varied.items())])

    @property
    def backbone(self) -> str | None:
        """Its own, if it does not use the shared one."""
        return flatten(self.overrides).get("backbone.name")

    @property
    def untrained(self) -> "Variant":
        """The row of its backbone as it was."""
        return Variant(UNTRAINED, {"backbone": self.backbone} if self.backbone else {}, {})


def list_variants(
    methods: list[str], file: Path | None, sweeps: list[Sweep], shared_method: str | None
) -> list[Variant]:
    if not methods and not file:
        methods = [shared_method] if shared_method else list(METHODS)
    families: dict[str, Any] = {method: {"method": method} for method in methods}
    for name, overrides in (read_toml(file)[0] if file else {}).items():
        if not isinstance(overrides, dict) or name in (*families, UNTRAINED):
            raise LookalikeError(f"{file}: {name!r} must be a [table] of settings, with a name that no other row has.")
        families[name] = overrides
    if strays := [sweep.only for sweep in sweeps if sweep.only and sweep.only not in families]:
        raise LookalikeError(f"--vary names {strays[0]!r}, which is not compared. Choose from: {', '.join(families)}.")

    variants = []
    for family, overrides in families.items():
        own = [sweep for sweep in sweeps if sweep.only in (None, family)]
        for values in itertools.product(*(sweep.values for sweep in own)):
            varied = {sweep.key: value for sweep, value in zip(own, values, strict=True)}
            keyed = {SETTING_KEYS.get(key.replace("-", "_"), key): value for key, value in varied.items()}
            variants.append(Variant(family, varied, merge(overrides, nest(keyed))))
            _check(variants[-1], shared_method)
    if not variants:
        raise LookalikeError("There is nothing to compare. Name some --methods.")
    return list({variant.name: variant for variant in variants}.values())


def _check(variant: Variant, shared_method: str | None) -> None:
    if shared := [key for key in flatten(variant.overrides) if key.startswith(_SHARED)]:
        raise LookalikeError(
            f"{variant.name} sets {shared[0]}, but all rows share their data, image size, budget and seeds. "
            "Give it as a flag, or make two comparisons."
        )
    if variant.overrides.get("method", shared_method) == UNTRAINED:
        raise LookalikeError("The untrained backbone is a row of every comparison. Name methods that train.")
    if shared_method and variant.overrides.get("method", shared_method) != shared_method:
        raise LookalikeError(f"The config is for the method {shared_method}, so it cannot serve {variant.name}.")
