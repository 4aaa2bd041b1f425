"""A brief `run` on busi, its `evaluate` and its `audit`, and with `--before` the same by an earlier release."""

from measuring import BRIEFLY, command, report_usage


def measure(options, work):
    releases = {"now": {}} | ({"before": {"PYTHONPATH": str(options.before.resolve())}} if options.before else {})
    for release, environment in releases.items():
        environment |= {"LOOKALIKE_CACHE": str(work / f"cache-{release}")}
        usage = command("run", options.data / "busi.csv", "-o", work / release, *BRIEFLY, **environment)
        report_usage(f"run, {release}", [usage])
    for name in ("evaluate", "audit"):
        turns = [
            [command(name, work / release, **environment) for release, environment in releases.items()]
            for _ in range(options.repeats)
        ]
        for release, usages in zip(releases, zip(*turns, strict=True), strict=True):
            report_usage(f"{name}, {release}", usages)
