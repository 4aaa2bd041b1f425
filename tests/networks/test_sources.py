"""Fetching backbones, from a hub of our own on the loopback address."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import timm
import torch
from huggingface_hub import constants, file_download

from lookalike.errors import LookalikeError
from lookalike.networks.backbones import hub as hub_files
from lookalike.networks.backbones import inception
from lookalike.networks.backbones.family import build_stages
from lookalike.networks.backbones.sources import locate

OWN, IMAGENET = (0.53, 0.53, 0.53), (0.485, 0.456, 0.406)
PREPROCESSOR = "preprocessor_config.json"


@pytest.fixture
def hub(tiny_dinov2, tmp_path, monkeypatch):
    files = {file.name: file.read_bytes() for file in tiny_dinov2.iterdir()}
    files[PREPROCESSOR] = json.dumps({"image_mean": OWN, "image_std": 0.25}).encode()
    state = SimpleNamespace(files=files, asked=[], breaking=None, gated=False, commit="a" * 40)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.asked.append(name := self.path.rpartition("/")[2])
            self.send_response(401 if state.gated else 200 if name in files else 404)
            self.send_header("X-Repo-Commit", state.commit)
            self.send_header("X-Error-Code", "GatedRepo" if state.gated else "" if name in files else "EntryNotFound")
            self.send_header("ETag", hashlib.sha1(files.get(name, b"")).hexdigest())
            self.send_header("Content-Length", str(len(files.get(name, b""))))
            self.end_headers()
            return name

        def do_GET(self):
            name = self.do_HEAD()
            self.wfile.write(files.get(name, b"")[: 10 if name == state.breaking else None])

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.address = f"http://127.0.0.1:{server.server_port}"
        download = hub_files.hf_hub_download
        state.download = lambda *names, **options: download(*names, **options, endpoint=state.address, token=False)
        monkeypatch.setattr(hub_files, "hf_hub_download", state.download)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        server.shutdown()


@pytest.mark.parametrize("moved_on", [False, True])
@pytest.mark.parametrize("cached", [[], ["config.json"], ["config.json", "model.safetensors"], [PREPROCESSOR]])
def test_a_partly_filled_cache_is_completed_once(cached, moved_on, hub):
    for name in cached:
        hub.download("maker/tiny", name)
    hub.commit = "b" * 40 if moved_on else hub.commit
    first = locate("maker/tiny", True)
    assert (first.architecture.mean, first.architecture.std) == (OWN, (0.25,) * 3)
    hub.asked.clear()
    assert (locate("maker/tiny", True), hub.asked) == (first, [])


def test_offline_the_statistics_are_not_guessed(hub, monkeypatch):
    for repository in ("maker/tiny", "facebook/dinov2-small"):
        for name in ("config.json", "model.safetensors"):
            hub.download(repository, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LookalikeError, match=PREPROCESSOR):
        locate("maker/tiny", True)
    assert locate("maker/tiny", False).weights is None
    assert locate("dinov2-small", True).architecture.mean == IMAGENET


def test_assumed_statistics_are_warned_of(hub, tiny_dinov2, tmp_path, capfd):
    own = shutil.copytree(tiny_dinov2, tmp_path / "own")
    (own / PREPROCESSOR).write_bytes(hub.files.pop(PREPROCESSOR))
    for name in ("maker/tiny", "maker/tiny", str(tiny_dinov2)):
        hub.asked.clear()
        assert locate(name, True).architecture.mean == IMAGENET
        assert "standard deviation of ImageNet" in capfd.readouterr().err
    assert locate("maker/tiny", True) and not hub.asked
    capfd.readouterr()
    assert (locate(str(own), True).architecture.mean, capfd.readouterr().err) == (OWN, "")


@pytest.mark.parametrize("name", ["config.json", PREPROCESSOR, "model.safetensors"])
def test_a_download_that_breaks_off_can_be_repeated(name, hub, command):
    hub.breaking = name
    command("fetch", "maker/tiny").refused(name, "broke off", "try again")
    hub.breaking = None
    assert locate("maker/tiny", True).weights.read_bytes() == hub.files["model.safetensors"]


def test_a_gated_model_says_how_to_get_access(hub, command):
    hub.gated = True
    command("fetch", "maker/tiny").refused("gated", "hf auth login")


def test_timms_prefix_names_the_hub(hub):
    assert locate("hf-hub:maker/tiny", True) == locate("maker/tiny", True)


def test_a_repositorys_own_code_is_never_fetched(hub, command):
    hub.files["config.json"] = json.dumps({"model_type": "own", "auto_map": {"AutoModel": "net.Net"}}).encode()
    hub.files["net.py"] = b"raise SystemExit"
    command("fetch", "maker/tiny").refused("'own'", "never run", "siglip")
    assert set(hub.asked) == {"config.json"}


@pytest.mark.parametrize("chunked", [False, True])
def test_googlenets_download_breaks_off(chunked, hub, tmp_path, monkeypatch, command):
    hub.breaking = name = "googlenet-1378be20.pth"
    hub.files[name] = bytes(100)
    if chunked:  # The client then raises an error of its own, where it otherwise returns too little.
        start = BaseHTTPRequestHandler.end_headers
        ending = lambda self: (self.send_header("Transfer-Encoding", "chunked"), start(self))  # noqa: E731
        monkeypatch.setattr(BaseHTTPRequestHandler, "end_headers", ending)
    weights = SimpleNamespace(IMAGENET1K_V1=SimpleNamespace(url=f"{hub.address}/{name}"))
    monkeypatch.setattr(inception, "GoogLeNet_Weights", weights)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path / "torch")
    command("fetch", "googlenet").refused("Cannot download GoogLeNet")
    assert hub.asked and not list((tmp_path / "torch/checkpoints").iterdir())


def test_timm_weights_that_were_cut_short(tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    source = locate(str(tmp_path), True)
    source.weights.write_bytes(source.weights.read_bytes()[:5000])
    with pytest.raises(LookalikeError, match="damaged"):
        build_stages(source.architecture, (64, 64), source.weights)


def test_the_licence_of_dinov2_is_known_without_its_model_card(hub):
    assert locate("facebook/dinov2-small", True).architecture.licence == "apache-2.0"
    assert locate("maker/other", True).architecture.licence is None
