"""The time and memory of the other commands, on few and on many images. Each command runs as a whole process."""

import shutil

from measuring import command, folder_of_images, report_usage, run_to_use

_COUNTS = (300, 3000)


def measure(options, work):
    run, (first, second, *_) = run_to_use(options, work), sorted((options.data / "ham10000/images").iterdir())
    report_usage("--help", [command("--help") for _ in range(3 * options.repeats)])
    for title, arguments in {
        "cache": ("cache",),
        "labels": ("labels", run),
        "explain": ("explain", run, first, second),
        "explain -o": ("explain", run, first, second, "-o", work / "why.png"),
        "search -o": ("search", run, first, "-o", work / "sheet.png"),
        "share": ("share", run, "-o", work / "shared"),
        "export": ("export", run, "-o", work / "model.onnx"),
    }.items():
        report_usage(title, [command(*arguments)])
    for count in _COUNTS:
        folder, copy = folder_of_images(options, work, count), work / f"run-{count}"
        shutil.copytree(run, copy, ignore=shutil.ignore_patterns("gallery"))
        for name, *arguments in (
            ("inspect", folder, "-o", work / f"inspection-{count}.html"),
            ("embed", copy, folder, "-o", work / f"vectors-{count}.npz"),
            ("predict", copy, folder),
            ("cluster", copy, folder, "-o", work / f"clusters-{count}"),
            ("index", copy, folder, "--include-held-out"),
            ("remove", copy, "--case", min(folder.iterdir())),
        ):
            report_usage(f"{name}, {len(list(folder.iterdir())):,} images", [command(name, *arguments)])
