"""The time and memory of the commands that take one image or none, and of those that work on a whole gallery."""

from measuring import GALLERY_SIZES, command, report_usage, run_to_use, with_gallery_of


def measure(options, work):
    run, (first, second, *_) = run_to_use(options, work), sorted((options.data / "ham10000/images").iterdir())
    report_usage("--help", [command("--help") for _ in range(options.repeats)])
    for title, arguments in {
        "cache": ("cache",),
        "explain": ("explain", run, first, second),
        "explain -o": ("explain", run, first, second, "-o", work / "why.png"),
        "search -o": ("search", run, first, "-o", work / "sheet.png"),
        "export": ("export", run, "-o", work / "model.onnx"),
    }.items():
        report_usage(title, [command(*arguments)])
    for size in GALLERY_SIZES:
        copy, case = with_gallery_of(size, run, work)
        for name, *arguments in (
            ("search", copy, first),
            ("labels", copy),
            ("share", copy, "-o", work / f"shared-{size}"),
            ("relocate", copy, options.data),
            ("remove", copy, "--case", case.path),
        ):
            report_usage(f"{name}, a gallery of {size:,}", [command(name, *arguments)])
