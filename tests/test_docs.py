"""What the manual shows is what lookalike promises. These tests run or check its examples, and read it in Chromium."""

import ast
import inspect
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import threading
import unicodedata
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import matplotlib
import pytest
import torch
from helpers import ROOT, block
from playwright.sync_api import expect, sync_playwright
from pypdf import PdfReader
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import lookalike
from lookalike import parts
from lookalike.api.segmentation import Segmentation
from lookalike.cli import app
from lookalike.settings import Settings
from lookalike.storage.run_folder import RunFolder

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def spans_in(page):
    """The pieces of code within a page's sentences and tables."""
    return re.findall(r"`([^`\n]+)`", re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL))


@pytest.mark.usefixtures("undrawn_plots")
def test_a_head_of_ones_own(table, pictures, quick_flags, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_parts.py").write_text(block("extending.md", "python"))
    train, compare = (
        shlex.split(line.replace("DATA", str(table)))[1:] for line in block("extending.md", "sh").splitlines()
    )
    subprocess.run([sys.executable, "-m", "lookalike", *train, *quick_flags], check=True)

    command("export", "runs/own", "-o", "own.onnx").refused("my_parts:LoudestHead", "--plugin")
    why = command("explain", "runs/own", *pictures[:2], "--json").json()
    assert "my_parts" not in sys.modules
    Path("runs/own/model/graph.onnx").unlink()
    in_pytorch = command("explain", "runs/own", *pictures[:2], "--plugin", "my_parts.py", "--json").json()
    assert why["similarity"] == pytest.approx(in_pytorch["similarity"], abs=1e-4)
    first, second = lookalike.load("runs/own").embed(pictures[:2])
    assert why["similarity"] == pytest.approx(first @ second, abs=1e-4)
    result = command(*compare, *quick_flags, "--seeds", 1, "--json").json()
    assert [row["name"] for row in result["rows"]] == ["untrained", "single head=average", "single head=loudest"]
    Path("my_parts.py").write_text(block("extending.md", "python").replace("2.0", "4.0"))
    assert command(*compare, *quick_flags, "--seeds", 1).err.count("is already done") == 1


def test_an_objective_and_a_schedule_of_ones_own(table, quick, tmp_path):
    batch_sizes = []

    @parts.register_schedule("five at a time")
    class Five(parts.Schedule):
        def next_batch(self, step, rng):
            return parts.BatchSpec(rng.choice(self.context.rows, 5))

    @parts.register_objective("spread out")
    class SpreadOut(parts.Objective):
        def forward(self, batch):
            batch_sizes.append(len(batch.labels))
            return sum(own.mean(dim=0).norm() for own in batch.embeddings())

    lookalike.train(table, tmp_path, objective="spread out", schedule="five at a time", **quick)
    assert batch_sizes == [5] * 12


def test_the_mixture(table, quick, tmp_path):
    (tmp_path / "mix.toml").write_text(block("extending.md", "toml"))
    assert lookalike.train(table, tmp_path / "run", config=tmp_path / "mix.toml", **quick).subspace_sizes == [8] * 4


def test_the_python_example(table, pictures, quick, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(table.parent, tmp_path / "work"))
    for name, picture in zip(("a.png", "b.png"), pictures, strict=False):
        shutil.copy(picture, name)
    train, names = lookalike.train, {}
    monkeypatch.setattr(lookalike, "train", lambda *arguments, **options: train(*arguments, **options, **quick))
    exec(block("python.md", "python"), names)
    assert names["why"].similarity == pytest.approx(names["vectors"][0] @ names["vectors"][1], abs=1e-4)
    assert Path(names["rows"][0]["path"]).name == pictures[0].name

    pixels = torch.zeros(2, 42, 56, 3, dtype=torch.uint8)
    names |= {"pixels": pixels, "make_pipeline": make_pipeline, "LogisticRegression": LogisticRegression}
    exec(blocks_in(ROOT / "docs/python.md", "python")[1], names)
    assert names["vectors"].shape == (2, quick["dim"]) and names["vectors"].requires_grad
    assert set(names["pipeline"].fit(pictures[:4], [0, 1, 0, 1]).predict(pictures[:4])) <= {0, 1}


def test_every_block_of_python_is_run_by_a_test():
    """A new block needs a test. The block of export.md runs in tests/export, and the others run in this file."""
    counts = {page.name: len(blocks) for page in PAGES if (blocks := blocks_in(page, "python"))}
    assert counts == {"dicom.md": 1, "export.md": 1, "extending.md": 1, "python.md": 2}


def test_the_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    names = {}
    for cell in json.loads((ROOT / "examples/tour.ipynb").read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec(re.sub(r'(steps(=|": ))\d+', r"\g<1>4", "".join(cell["source"])), names)
    assert names["rows"][0]["path"] == str(names["query"].absolute())
    assert names["why"].similarity == pytest.approx(names["rows"][1]["similarity"], abs=1e-3)


def shell_of(page):
    return "".join(blocks_in(page, "sh")).replace("\\\n", "")


def commands_in(page):
    lines = re.findall(r"(?:^|-m )lookalike (.*)", shell_of(page), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_every_command_in_the_docs_is_understood():
    commands = [arguments for page in PAGES for arguments in commands_in(page)]
    assert len(commands) > 100
    in_sentences = [shlex.split(span) for page in PAGES for span in spans_in(page) if span.startswith("lookalike ")]
    for _, *arguments in in_sentences:
        if len(arguments) == 1:  # The sentence only names the command.
            assert arguments[0] in app
        elif arguments[0] != "COMMAND":
            commands.append(arguments)
    for arguments in commands:
        app.parse_args(arguments, exit_on_error=False)


def flags_of(group):
    """The flags of a command and of all commands below it."""
    flags = {name for name in group if name.startswith("-")}
    if group.default_command:
        flags |= {name for argument in group.assemble_argument_collection() for name in argument.names}
    return flags.union(*(flags_of(group[name]) for name in group if not name.startswith("-")))


def test_every_flag_in_a_sentence_exists():
    scripts = "".join(script.read_text(encoding="utf-8") for script in (ROOT / "benchmarks").rglob("*.py"))
    known = flags_of(app) | set(re.findall(r'add_argument\(\s*"(--[\w-]+)', scripts))
    spans = [span for page in PAGES for span in spans_in(page) if span.startswith("-") or span.split()[0] in app]
    shown = {flag for span in spans for flag in re.findall(r"--[a-z][\w-]*", span)}
    assert len(shown) > 50 and shown - known == set()


def subclasses(base):
    return [base, *(found for child in base.__subclasses__() for found in subclasses(child))]


def test_every_setting_in_the_docs_exists():
    """A part declares its own settings, so a key need only be declared by some class of settings."""
    known = {name for settings in subclasses(Settings) for name in settings.model_fields}
    # These pages name a plug-in's settings, which its own test runs, and the modules of the source.
    pages = [page for page in PAGES if page.name not in ("extending.md", "architecture.md")]
    code = "\n".join(text for page in pages for text in [shell_of(page), *spans_in(page)])
    sections = "backbone|budget|data|embedding|hardware|head|objective|optimiser|schedule|views"
    shown = {*re.findall(rf"(?<![\w./-])(?:{sections})\.(\w+)", code), *re.findall(r"--set '?(?:\w+\.)?(\w+)", code)}
    no_settings = {"csv", "html", "json", "key"}  # The endings of file names, and `--set key=value`.
    assert len(shown) > 15 and shown - known - no_settings == set()


def test_every_script_in_the_docs_exists():
    code = " ".join(text for page in PAGES for text in [shell_of(page), *spans_in(page)])
    shown = set(re.findall(r"(?<![\w/])(?:benchmarks|configs|examples)/[\w./-]+", code))
    assert len(shown) > 20 and [path for path in shown if not (ROOT / path).exists()] == []
    listed = spans_in(ROOT / "benchmarks/README.md")
    assert [script.name for script in (ROOT / "benchmarks").glob("*.py") if script.name not in listed] == []


# What the names in the manual's Python stand for.
NAMED = {name: getattr(module, name) for module in (lookalike, parts) for name in module.__all__} | {
    "lookalike": lookalike,
    "model": lookalike.Model,
    "answer": lookalike.Answer,
    "why": lookalike.Explanation,
}


def meaning_of(node):
    """The object that a dotted name refers to, or None if the name is not lookalike's. A missing attribute raises."""
    if isinstance(node, ast.Name):
        return NAMED.get(node.id)
    if not isinstance(node, ast.Attribute) or (owner := meaning_of(node.value)) is None:
        return None
    if (owner, node.attr) == (lookalike.Model, "segment"):
        return Segmentation
    return None if node.attr in getattr(owner, "__dataclass_fields__", ()) else getattr(owner, node.attr)


def python_in(page):
    """The syntax trees of a page's blocks of Python, and of each span that is valid Python and is no file's name."""
    spans = [span for span in spans_in(page) if not re.search(r"\.(gz|html|json|onnx|png|safetensors)$", span)]
    for code in [*blocks_in(page, "python"), *spans]:
        with suppress(SyntaxError):
            yield ast.parse(code)


def test_every_python_name_and_keyword_in_the_docs_exists():
    checked = 0
    for node in (node for page in PAGES for tree in python_in(page) for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute):
            checked += meaning_of(node) is not None
        elif isinstance(node, ast.Call) and node.keywords and (function := meaning_of(node.func)):
            inspect.signature(function).bind_partial(**{keyword.arg: None for keyword in node.keywords})
    assert checked > 25


def test_every_keyword_that_a_sentence_shows_alone_exists():
    """Such a keyword is written as `name=`, `name=True`, `name=[...]` or `name={...}`."""
    methods = [method for owner in (lookalike.Model, Segmentation) for method in vars(owner).values()]
    functions = filter(inspect.isfunction, [*NAMED.values(), *methods])
    known = {name for function in functions for name in inspect.signature(function).parameters}
    matches = (re.match(r"([a-z_]+)=($|True|False|\[|\{)", span) for page in PAGES for span in spans_in(page))
    shown = {match[1] for match in matches if match}
    assert len(shown) > 3 and shown - known == set()


@pytest.mark.parametrize("page", sorted((ROOT / "docs/methods").iterdir()), ids=lambda page: page.stem)
def test_each_method_trains_as_its_page_shows(page, table, quick_flags, tmp_path, monkeypatch, command):
    """`train` stands in for `run`, whose evaluation and report are the same for every method."""
    monkeypatch.chdir(tmp_path)
    assert commands_in(page)
    for arguments in commands_in(page):
        if arguments[:2] == ["run", "DATA"]:
            outcome = command("train", table, *arguments[2:], *quick_flags)
            assert outcome.code == 0, (arguments, outcome.err)


@pytest.mark.usefixtures("no_plots", "undrawn_plots")
def test_the_commands_that_use_a_run(segmented_run, table, pictures, tmp_path, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(table.parent, tmp_path / "work"))
    shutil.copytree(segmented_run, "runs/a")
    lines = table.read_text(encoding="utf-8").splitlines()
    Path("cases.csv").write_text("".join(f"{line},{'60,female' if n else 'age,sex'}\n" for n, line in enumerate(lines)))
    for name, picture in zip(("query.jpg", "match.jpg", "new-scans/a.png", "scans/a.png"), pictures, strict=False):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(picture, name)
    command("index", "runs/a", "cases.csv", "--keep-columns", "age,sex")
    command("embed", "runs/a", table, "-o", "theirs.npz")
    stand_ins = {"DATA": table, "OTHER_DATA": table, "true-masks": table.parent / "masks"}
    stand_ins |= {"scan.jpg": "query.jpg", "clip.dcm": "query.jpg", "mel": "dotted", "nv": "plain", "12": "1"}
    for page in ("inspect", "audit", "metrics", "searching", "predicting", "explanations", "masks"):
        for arguments in commands_in(ROOT / f"docs/{page}.md"):
            # These two train for minutes, and `runs/ct` is a run of volumes. They have tests of their own.
            if arguments[:2] not in (["segment", "train"], ["segment", "compare"], ["explain", "runs/ct"]):
                outcome = command(*(stand_ins.get(word, word) for word in arguments))
                assert outcome.code == 0, (arguments, outcome.err)


def shortened(words, quick):
    """The same command with a tiny network and a few steps."""
    if "--steps" not in words:
        return words
    words[words.index("--steps") + 1] = "4"
    return [*words, "--encoder", "none"] if words[0] == "segment" else [*words, "--backbone", quick["backbone"]]


def follow(commands, quick, command):
    """Run a block of a worked page, and return the lines that lookalike printed."""
    printed = []
    for program, *words in map(shlex.split, commands.replace("\\\n", "").splitlines()):
        if program == "python":
            subprocess.run([sys.executable, ROOT / words[0], *words[1:]], check=True)
        elif program != "lookalike":
            subprocess.run([program, *words], check=True)
        elif words[0] != "serve":
            outcome = command(*shortened(words, quick))
            assert outcome.code == 0, (words, outcome.err)
            printed += (outcome.err + outcome.out).splitlines()
    return printed


@pytest.mark.usefixtures("no_plots", "undrawn_plots")
@pytest.mark.parametrize("page", ["first-run.md", "folder.md", "table.md", "dicom.md", "dicom-table.md"])
def test_a_worked_page_prints_what_it_shows(page, quick, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    text, printed, compared = (ROOT / "docs" / page).read_text(encoding="utf-8"), [], 0
    for language, content in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            printed = follow(content, quick, command)
        elif language == "python":
            exec(content, {})
        elif language == "csv":
            assert any(table.read_text().startswith(content) for table in tmp_path.glob("*/*.csv"))
        else:
            # Tables, scores and the choice of model depend on the training, which is shortened here.
            shown = [line for line in content.splitlines() if not re.search(r"^ |…|\d\.\d|dinov2|^Keeping", line)]
            assert [line for line in shown if line not in printed] == [], printed
            compared += len(shown)
    assert compared >= 5


def test_the_privacy_page_says_of_every_file_of_a_run_whether_it_holds_names():
    rows = re.findall(
        r"^\| (?:results|records).*", (ROOT / "docs/privacy.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    listed = set(re.findall(r"`([^`/]+)", "".join(rows)))
    assert {entry.parts[1] for entry in vars(RunFolder("run")).values() if entry.parts[1:]} <= listed


def test_every_link_of_the_readme_leads_somewhere():
    targets = re.findall(r"\]\((?!https:)([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert [target for target in targets if not (ROOT / target).exists()] == []


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The build is strict, so a broken link or anchor fails it."""
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", folder], cwd=ROOT, check=True)
    return folder


def test_the_reference_has_every_public_name(site):
    page = (site / "reference.html").read_text(encoding="utf-8")
    names = [f"lookalike.{name}" for name in lookalike.__all__]
    names += [f"lookalike.parts.{name}" for name in parts.__all__ if not name.startswith("register_")]
    assert [name for name in names if f'id="{name}"' not in page] == []
    assert [name for name in [*parts.__all__, "Segmentation.mask"] if name not in page] == []
    assert "**options" not in page and page.count("The resolution at which a slide is cut") == 12


@pytest.fixture
def reader(site):
    """A phone's browser on the served manual. No script or request may fail, and none may leave the site."""
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address, faults = f"http://127.0.0.1:{server.server_port}/", []
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(base_url=address, viewport={"width": 390, "height": 844})
        # Such a request is stopped before it leaves, and noted.
        context.route(lambda url: not url.startswith(address), lambda route: route.abort())
        context.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
        context.on("response", lambda response: response.status < 400 or faults.append(response.url))
        context.on("console", lambda message: message.type != "error" or faults.append(message.text))
        context.on("weberror", lambda error: faults.append(error.error))
        yield context.new_page()
        browser.close()
        server.shutdown()
    assert faults == []


@pytest.mark.parametrize(
    ("word", "title", "shown"), [("Mahalanobis", "Searching", "Mahalanobis"), ("skin", "Results", "HAM10000")]
)
def test_the_first_result_of_a_search_is_the_right_page(word, title, shown, reader):
    reader.goto("index.html")
    reader.locator(".md-header__button[for=__search]").click()
    reader.get_by_role("textbox", name="Search").fill(word)
    reader.keyboard.press("End")  # The theme searches when a key is released.
    reader.locator(".md-search-result__link").first.click()
    expect(reader.locator("article h1")).to_contain_text(title)
    expect(reader.locator("article")).to_contain_text(shown)


def test_the_search_index_has_the_skin_results_under_that_word(site):
    sections = json.loads((site / "search/search_index.json").read_text(encoding="utf-8"))["docs"]
    (skin,) = (section for section in sections if section["location"] == "results.html#skin")
    assert skin["title"] == "Skin" and "melanoma" in skin["text"]


def letters(text):
    """Without spaces and ligatures, which printing changes."""
    return "".join(unicodedata.normalize("NFKC", text).split())


@pytest.mark.parametrize("page", ["public-data.html", "results.html"])
def test_the_tables_print_whole(page, reader):
    reader.goto(page)
    cells = reader.locator("article :is(th, td)").all_inner_texts()
    pdf = reader.pdf(format="A4", margin=dict.fromkeys(("left", "right"), "2cm"))
    printed = letters("".join(sheet.extract_text() for sheet in PdfReader(io.BytesIO(pdf)).pages))
    assert len(cells) > 50 and [cell for cell in cells if letters(cell) not in printed] == []


def test_the_manual_fits_a_phone_and_shows_its_pictures(reader, site):
    illustrated = [page for page in site.rglob("*.html") if "<img" in page.read_text(encoding="utf-8")]
    shown = set()
    for page in [*illustrated, site / "reference.html", site / "results.html"]:
        reader.goto(page.relative_to(site).as_posix())
        assert reader.evaluate("document.documentElement.scrollWidth") <= 390, page.name
        pictures = reader.evaluate("[...document.images].map(image => [image.src, image.naturalWidth])")
        assert all(width > 0 for _, width in pictures), pictures
        shown |= {source.rpartition("/")[2] for source, _ in pictures}
    assert shown == {picture.name for picture in (ROOT / "docs/pictures").iterdir()}
