"""A disk without hard links is played by a library that makes the system's calls fail, as exFAT does."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

import lookalike

SHIM = """#include <errno.h>
int link(const char *a, const char *b) { errno = EPERM; return -1; }
int linkat(int a, const char *b, int c, const char *d, int e) { errno = EPERM; return -1; }
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_lance_can_read_but_not_write_without_them(own_run, tmp_path):
    """If it learns to write, the refusal can go."""
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "shim.so"], input=SHIM.encode(), check=True)
    script = """import lancedb, sys
table = lancedb.connect(sys.argv[1]).open_table("cases")
print(len(table.head()))
table.delete("true")"""
    environment = os.environ | {"LD_PRELOAD": str(tmp_path / "shim.so")}
    done = subprocess.run(
        [sys.executable, "-c", script, own_run / "gallery"], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "5\n"
    assert "Operation not permitted" in done.stderr


@pytest.mark.usefixtures("no_plots")
def test_a_run_keeps_its_model_and_report_and_is_told_the_fix(table, quick_flags, pictures, tmp_path, command):
    def link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    run = tmp_path / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "link", link)
        outcome = command("run", table, "-o", run, *quick_flags, "--json")
        assert "map_at_r" in outcome.json()
        assert "no hard links" in outcome.err
        assert (run / "report.html").exists()
        command("index", run, table).refused("no hard links", "Move the run")

    assert command("run", "-o", run, "--resume").code == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "link", link)
        found = lookalike.load(run).search(pictures[0])[0]
        command("remove", run, "--case", found["path"]).refused("no hard links")
        assert (run / "report.html").exists()
