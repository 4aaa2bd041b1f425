"""A cold `search` and `predict` of one image, beside importing PyTorch. Each runs as a whole process."""

from measuring import command, python, report, report_usage, run_to_use


def measure(options, work):
    run, image = run_to_use(options, work), min((options.data / "ham10000/images").iterdir())
    turns = [
        (python("-c", "import torch"), command("search", run, image), command("predict", run, image))
        for _ in range(2 * options.repeats)
    ]
    imports, *others = zip(*turns, strict=True)
    report_usage("import torch", imports)
    for name, usages in zip(("search", "predict"), others, strict=True):
        report_usage(name, usages)
        times = [usage.seconds / importing.seconds for usage, importing in zip(usages, imports, strict=True)]
        report(f"{name}, times as long as the import", times)
