"""The share of an ADSL run that goes to clustering, scoring and validation."""

import time

from measuring import apart


def seconds(data, out, options):
    """Of the overhead, of the training, and of the whole `run`."""
    started = time.monotonic()
    from lookalike.api.training import complete_run
    from lookalike.config.options import TrainOptions
    from lookalike.schedules import DynamicSchedule
    from lookalike.storage.run_folder import RunFolder

    score_neurons, scoring = DynamicSchedule.after_backward, []

    def timed_scoring(schedule, batch):
        before = time.monotonic()
        score_neurons(schedule, batch)
        scoring.append(time.monotonic() - before)

    DynamicSchedule.after_backward = timed_scoring
    complete_run(data, out, TrainOptions(method="adsl", **options), started=started)
    whole, history = time.monotonic() - started, RunFolder(out).read_manifest().history
    between = sum(past.other_seconds for past in history)
    return between + sum(scoring), between + sum(past.step_seconds for past in history), whole


def measure(options, work):
    cases = {
        "the default recipe on ham10000": ("ham10000/metadata.csv", {"label": "dx", "group": "lesion_id"}),
        "the paper's recipe, two epochs of busi": ("busi.csv", {"recipe": "paper", "epochs": 2}),
    }
    for number, (name, (data, flags)) in enumerate(cases.items()):
        overhead, training, whole = apart(seconds, options.data / data, work / str(number), flags).value
        print(f"{name}: {overhead / whole:.1%} of a run of {whole:.0f} s, {overhead / training:.1%} of its training")
