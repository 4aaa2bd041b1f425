"""The package as a user gets it: from a wheel, and on a machine with no network."""

import ast
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import numpy as np
import pytest
from helpers import ROOT, client_at, serving, touch

import lookalike
from lookalike.networks.backbones import hub as hub_files

# Python reports its own sockets to the hook. Compiled libraries do not, but they obey the proxy variables.
WATCHED = """
import sys

def watch(event, details):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo", "socket.gethostbyname"):
        with open("attempts.txt", "a") as log:
            print(event, details, file=log)
        raise OSError("no network")

sys.addaudithook(watch)
"""
USE_AND_SERVE = """
import lookalike.cli

model = lookalike.load(sys.argv[1])
assert len(model.search(sys.argv[2])) == 10
assert "sklearn" not in sys.modules, "It would slow every search from the command line."
assert model.segment.mask(sys.argv[2]).ndim == 2
lookalike.cli.main(["serve", sys.argv[1], "--port", "0"])
"""


def use_server(address, image):
    with client_at(address) as client:
        assert "main.js" in client.get("/").text
        assert client.get("/main.js").is_success
        nearest = client.post("/api/search", content=image.read_bytes()).json()["neighbours"][0]
        why = client.post(f"/api/explain/{nearest['id']}", content=image.read_bytes()).json()
    assert why["similarity"] == pytest.approx(nearest["similarity"], abs=1e-3)


def test_the_wheel_runs_the_demo_and_serves_it(pictures, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    alone = ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *alone, "--no-build-isolation", "-w", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", *alone, "--target", site, *tmp_path.glob("*.whl")], check=True)
    assert (site / "lookalike/py.typed").exists()
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}}
    where = subprocess.check_output([sys.executable, "-c", "import lookalike; print(lookalike.__file__)"], **outside)
    assert where.startswith(bytes(site))

    printed = subprocess.check_output([site / "bin/lookalike", "demo", "--minutes", "0.01"], text=True, **outside)
    assert str(tmp_path / "runs/demo/report.html") in printed
    assert "These images are synthetic" in (tmp_path / "runs/demo/report.html").read_text()
    with serving([site / "bin/lookalike", "serve", "runs/demo", "--port", "0"], **outside) as address:
        use_server(address, pictures[0])


def test_every_import_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [own for name, extra in project["optional-dependencies"].items() if name != "dev" for own in extra]
    declared = {re.match(r"[\w-]+", own)[0] for own in project["dependencies"] + extras}
    nodes = [node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    outside = {module.partition(".")[0] for module in modules} - {*sys.stdlib_module_names, "lookalike"}
    owners = packages_distributions()
    assert [name for name in outside if not {own.lower().replace("_", "-") for own in owners[name]} & declared] == []


def test_a_saved_run_opens_no_connection(segmented_run, pictures, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        names = [case(f"{kind}_proxy") for kind in ("http", "https", "all") for case in (str.lower, str.upper)]
        environment = {key: value for key, value in os.environ.items() if not re.match("HF_|no_proxy", key, re.I)}
        environment |= dict.fromkeys(names, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        options = {"cwd": tmp_path, "env": environment | {"HF_HOME": str(tmp_path / "empty")}}
        with serving([sys.executable, "-c", WATCHED + USE_AND_SERVE, segmented_run, pictures[0]], **options) as address:
            use_server(address, pictures[0])
        assert not (tmp_path / "attempts.txt").exists()

        control = f"import socket; socket.create_connection({proxy.getsockname()})"
        subprocess.run([sys.executable, "-c", WATCHED + control], capture_output=True, **options)
        assert (tmp_path / "attempts.txt").exists()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_fetched_weights_train_offline_and_keep_their_licence(table, quick, pictures, tmp_path, monkeypatch, command):
    hub = shutil.copytree(quick["backbone"], tmp_path / "hub")
    (hub / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    (hub / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.1, 0.2, 0.3]}))
    monkeypatch.setattr(hub_files, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(hub_files, "hf_hub_download", lambda repository, name, **options: hub / name)
    online = lookalike.train(table, tmp_path / "online", **quick | {"backbone": "maker/tiny"})
    assert "cc-by-nc-4.0" in command("fetch", "maker/tiny", "-o", tmp_path / "carried").out
    command("fetch", "maker/tiny", "-o", tmp_path / "carried").refused("--overwrite")
    command("fetch", "maker/tiny", "-o", hub, "--overwrite").refused("more than a fetched backbone")
    touch(tmp_path, "own/weights.pt")
    command("fetch", "maker/tiny", "-o", tmp_path / "own", "--overwrite").refused("more than a fetched backbone")

    shutil.rmtree(hub)
    offline = lookalike.train(table, tmp_path / "offline", **quick | {"backbone": str(tmp_path / "carried")})
    np.testing.assert_array_equal(offline.embed(pictures[:3]), online.embed(pictures[:3]))
    assert (
        "maker/tiny, are published under the licence cc-by-nc-4.0" in (tmp_path / "offline/model-card.md").read_text()
    )
