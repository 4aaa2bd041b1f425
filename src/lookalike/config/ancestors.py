"""The earlier runs behind `--start-from` and `--split-from`: their data settings, and the cases that they learned."""

from dataclasses import dataclass, replace
from pathlib import Path

from lookalike.config.options import UNTRAINED
from lookalike.config.settings import read_config
from lookalike.console import note
from lookalike.data.dataset import Case
from lookalike.data.inheriting import GROUPS_AND_PRIVACY, found_pattern, inherited_data
from lookalike.data.settings import DataSettings, with_todays_defaults
from lookalike.data.split_file import read_split
from lookalike.inference.model_folder import DESCRIPTION_FILE, model_folder, read_description
from lookalike.settings import Table
from lookalike.storage.run_folder import RunFolder

# Data settings that hold all of these keys come from a run's stored config, and not from a user's flags.
_IN_EVERY_STORED_RUN = {"keep_columns", "hide_names", "split_seed", "unseen_classes"}
UNKNOWN_ANCESTOR = (
    "An earlier model that was given to --start-from has no run folder where it was then, so its training images are "
    "unknown. If any of them are scored here, the metrics are too high."
)


def method_of(start: str) -> str | None:
    """Return the method that trained the model at the path `start`, or None if the model is untrained."""
    method = read_description(model_folder(Path(start)))[0].method
    return None if method == UNTRAINED else method


def run_of(start: str | Path) -> RunFolder:
    """Return the run folder for a path that names either a run or the `model/` folder inside a run.

    For a model that is outside any run, return the model's folder, in which the run's marker file does not exist.
    """
    given = RunFolder(start)
    parent = RunFolder(given.path.absolute().parent)
    return parent if not given.marker.exists() and parent.marker.exists() and given.path.name == "model" else given


def data_settings_of(start: str | Path) -> DataSettings:
    """Return the settings with which the run at `start` read its data.

    For a model without its run, only the settings for the kind of label and the kind of case are known.
    """
    if (run := run_of(start)).marker.exists():
        stored = with_todays_defaults(read_config(run.config).data.model_dump())
        return DataSettings(**stored | {"hide_names": run.hides_names})
    model = read_description(model_folder(run.path))[0]
    settings = DataSettings(source=str(run.path), case=model.cases.by, **model.label_kind.data_settings())
    return settings.for_model(model.label_kind, model.cases)


def inherited_data_settings(overrides: Table) -> Table:
    """Return the data settings that a training takes over from earlier runs.

    `--start-from` passes on all of a run's data settings, and `--split-from` passes on only the settings for groups and
    privacy.
    """
    given, inherited = overrides["data"], dict[str, object]()
    if given.keys() >= _IN_EVERY_STORED_RUN:
        # A run's stored settings are complete, and must stay unchanged to resume or repeat that run.
        return {}
    for earlier, only in ((overrides.get("start_from"), None), (given.get("split_from"), GROUPS_AND_PRIVACY)):
        if not earlier:
            continue
        is_run = run_of(earlier).marker.exists()
        if is_run or not only:
            inherited |= inherited_data(given | inherited, data_settings_of(earlier), only)
        if is_run:
            inherited |= found_pattern(given | inherited, read_split(run_of(earlier).split).cases)
    if names := [name.replace("_", "-") for name in inherited]:
        note(f"Taking over these settings from the earlier run: {', '.join(names)}.")
    return inherited


@dataclass(frozen=True)
class Ancestors:
    """The run that a model started from, the run that this one started from, and so on."""

    cases: list[list[Case]]
    """For each of these runs, the cases that it learned, in the split `train`, and those that chose it, in `val`."""
    is_complete: bool
    """Whether all of these runs could be found."""

    @classmethod
    def of(cls, start_from: str | None) -> "Ancestors":
        cases: list[list[Case]] = []
        visited: set[Path] = set()  # A run that was overwritten can seem to descend from itself.
        while start_from and (run := run_of(start_from)).path not in visited:
            visited.add(run.path)
            if not (run.marker.exists() and run.model.exists()):
                return cls(cases, is_complete=(run.path / DESCRIPTION_FILE).exists() and not method_of(start_from))
            config = read_config(run.config)
            if method_of(start_from):
                if not (of_run := [case for case in read_split(run.split).cases if case.split in ("train", "val")]):
                    return cls(cases, is_complete=False)
                cases.append([replace(case, split="train") for case in of_run] if config.budget.refit else of_run)
            start_from = config.start_from
        return cls(cases, is_complete=True)
