"""Check that a shared copy works in the light install, which has no PyTorch. `make light` runs this.

Run it with the Python of a full install. It uses only the standard library, and no feature of one operating system.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}


def call(*arguments, status=0):
    done = subprocess.run(list(map(str, arguments)), **CAPTURED)
    assert done.returncode == status, f"{arguments} ended with status {done.returncode}:\n{done.stderr}"
    return done.stderr if status else done.stdout


def result_of(python, *arguments):
    return json.loads(call(python, "-m", "lookalike", *arguments, "--json"))


def install(folder):
    venv.create(folder, with_pip=True)
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    call(python, "-m", "pip", "install", "--no-compile", ROOT / "light")
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file() and not file.is_symlink())
    print(f"The light install takes {size / 1e9:.2f} GB.")
    assert "No module named 'torch'" in call(python, "-c", "import torch", status=1)
    return python


def share_a_run():
    """Train and share with the full install. Return its search and its prediction, and leave only the copy behind."""
    call(
        sys.executable, "-m", "lookalike", "demo", "--minutes", "0.01", "-o", "owner/run", "--cache-dir", "owner/cache"
    )
    call(sys.executable, "-m", "lookalike", "share", "owner/run", "-o", "copy")
    Path("mine").mkdir()
    shutil.copyfile(min(Path("owner").glob("**/images/*.png")), "mine/query.png")
    expected = [result_of(sys.executable, command, "owner/run", "mine/query.png") for command in ("search", "predict")]
    shutil.rmtree("owner")
    return expected


def use_the_commands(python, matches, predictions):
    found = result_of(python, "search", "copy", "mine/query.png", "-o", "matches.png")
    assert all(abs(a["similarity"] - b["similarity"]) < 1e-4 for a, b in zip(found, matches, strict=True))
    (ours,), (theirs,) = result_of(python, "predict", "copy", "mine/query.png"), predictions
    probabilities = [key for key in theirs if key.startswith("p_")]
    assert probabilities and all(abs(ours[key] - theirs[key]) < 1e-4 for key in probabilities)
    why = result_of(python, "explain", "copy", "mine/query.png", found[0]["path"], "-o", "why.png")
    assert why["map_a"] and Path("why.png").exists() and Path("matches.png").exists()
    assert Path(result_of(python, "inspect", "mine")["page"]).exists()
    assert len(result_of(python, "index", "copy", "mine")["added"]) == 1
    assert result_of(python, "remove", "copy", "--case", found[-1]["path"])["removed"] == [found[-1]["path"]]
    assert "pip install ." in call(python, "-m", "lookalike", "run", "mine", "-o", "new", status=2)


def use_the_server(python):
    with subprocess.Popen([python, "-m", "lookalike", "serve", "copy", "--port", "0"], **CAPTURED) as server:
        try:
            said = ""
            while not (address := re.search(r"(http://127\S+)\?token=(\w+)", said)):
                line = server.stderr.readline()
                assert line, said
                said += line

            def ask(route, content=None):
                request = urllib.request.Request(address[1] + route, content, {"authorization": f"Bearer {address[2]}"})
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    request, timeout=120
                ) as response:
                    return response.read()

            query = Path("mine/query.png").read_bytes()
            match = json.loads(ask("api/search", query))["neighbours"][-1]
            why = json.loads(ask(f"api/explain/{match['id']}", query))
            assert abs(why["similarity"] - match["similarity"]) < 0.01
            assert ask(f"api/cases/{match['id']}/preview").startswith(b"\xff\xd8") and b"main.js" in ask("")
            assert json.loads(ask("api/layout"))["x"]
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        os.chdir(temporary)
        os.environ.update(LOOKALIKE_CACHE=str(Path("cache").absolute()), LOOKALIKE_PATIENT_KEY="a key", PYTHONUTF8="1")
        expected = share_a_run()
        os.environ.pop("PYTHONPATH", None)
        light = install(Path("light").absolute())
        use_the_commands(light, *expected)
        use_the_server(light)
        os.chdir(ROOT)
    print("A shared copy works in the light install.")
