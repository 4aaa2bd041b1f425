"""How much longer `embed` and a training take beside one process that keeps a core busy."""

import subprocess
import sys

from measuring import BRIEFLY, command, folder_of_images, report, report_usage, run_to_use

_IMAGES = 400


def measure(options, work):
    run, folder = run_to_use(options, work), folder_of_images(options, work, _IMAGES)
    commands = {
        "embed": ("embed", run, folder, "-o", work / "vectors.npz", "--overwrite"),
        "train": ("train", options.data / "busi.csv", "-o", work / "trained", *BRIEFLY, "--overwrite"),
    }
    command(*commands["train"])  # This fills the cache, so that every turn does the same work.
    for name, arguments in commands.items():
        alone, beside = [], []
        for _ in range(options.repeats):
            alone.append(command(*arguments))
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    beside.append(command(*arguments))
                finally:
                    busy.kill()
        report_usage(f"{name} alone", alone)
        report_usage(f"{name} beside a busy process", beside)
        report(
            f"{name}, times as long", [slow.seconds / fast.seconds for slow, fast in zip(beside, alone, strict=True)]
        )
