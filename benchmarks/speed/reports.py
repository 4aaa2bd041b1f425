"""`evaluate` and `audit` of a briefly trained run on busi, and with `--before` the same by an earlier release."""

from measuring import command, report_usage


def measure(options, work):
    releases = {"now": {}} | ({"before": {"PYTHONPATH": str(options.before.resolve())}} if options.before else {})
    for release, environment in releases.items():
        environment |= {"LOOKALIKE_CACHE": str(work / f"cache-{release}")}
        command("run", options.data / "busi.csv", "-o", work / release, "--steps", 20, **environment)
    for name in ("evaluate", "audit"):
        turns = [
            [command(name, work / release, **environment) for release, environment in releases.items()]
            for _ in range(options.repeats)
        ]
        for release, usages in zip(releases, zip(*turns, strict=True), strict=True):
            report_usage(f"{name}, {release}", usages)
