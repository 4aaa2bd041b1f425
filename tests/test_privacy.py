"""Names: ids are planted wherever data can hold one, and every byte that is written or served is searched."""

import base64
import copy
import io
import json
import os
import pickle
import re
import shutil
import zlib
from contextlib import suppress
from fnmatch import fnmatch

import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import scene, write_dicom
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from lookalike.cli import main
from lookalike.errors import LookalikeError, Message, message_of, without_names
from lookalike.gallery.store import case_id
from lookalike.server.app import create_app
from lookalike.server.serving import open_service
from lookalike.storage.manifest import Manifest
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import read_csv, write_csv

SECRET = "zqxjk"
"""Part of every planted name."""
WORKING_RECORDS = ["config.toml", "split.csv", "gallery/cases.lance/*", "clusters/clusters.csv", "audit/*.csv"]
"""All that still holds names in a run that hides them. The manual has this list."""
HIDDEN_ON_REQUEST = {"predictions.csv", "inspection.html", "inspection-findings.csv", "audit/audit.html"}
HIDDEN_ON_REQUEST |= {"lookalike-run.json"}
ID_COLUMNS, OTHER_COLUMNS = ["lower", "suffixed", "prefixed", "remark", "joined"], ["age", "sex"]
BASE64 = re.compile(rb"base64,\s*([A-Za-z0-9+/=\s]+)")
SEGMENTER = ["--steps", 1, "--encoder", "none", "--image-size", 32, "--set", "width=4"]


def layers(content):
    """The bytes, and all that lies in them as base64, or compressed as in PDF streams and PNG chunks."""
    yield BASE64.sub(b",", content)  # A few megabytes of base64 spell any five letters now and then.
    for text in BASE64.findall(content):
        yield from layers(base64.b64decode(text))
    for start in re.finditer(rb"\x78[\x01\x5e\x9c\xda]", content):
        with suppress(zlib.error):
            inflated = zlib.decompressobj().decompress(memoryview(content)[start.start() :])
            yield re.sub(rb"\)\s*-?[\d.]+\s*\(", b"", inflated)  # A PDF parts a word where it kerns.


def has_name(content):
    """Without its zeros, text in UTF-16 or UTF-32 is ASCII."""
    content = content.encode() if isinstance(content, str) else content
    return any(SECRET.encode() in layer.replace(b"\0", b"").lower() for layer in layers(content))


def naming_files(folder, but=()):
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    assert files
    return {
        name
        for name, path in files.items()
        if not any(fnmatch(name, pattern) for pattern in but) and (has_name(name) or has_name(path.read_bytes()))
    }


def tagged(image, path):
    text, exif = PngInfo(), Image.Exif()
    text.add_text("Author", f"Jane {SECRET}", zip=True)
    exif[ExifTags.Base.Artist] = f"Jane {SECRET}"
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif, pnginfo=text, comment=SECRET)


class Planted:
    """With unreadable files, a leak, duplicates under two labels, and masks that are missing or unusable."""

    def __init__(self, root, table):
        self.root, self.table, self.masks = root, root / f"{SECRET}-cohort.csv", root / f"{SECRET}-masks"
        self.masks.mkdir(parents=True)
        rows = []
        for number, row in enumerate(read_csv(table)):
            group, image = f"{SECRET.upper()}{number // 2:03d}", Image.open(table.parent / row["path"])
            path = root / "images" / group / f"{group}-{number}.{({1: 'jpg', 2: 'dcm'}).get(number % 10, 'png')}"
            if path.suffix == ".dcm":
                write_dicom(path, np.asarray(image), "RGB", PatientName=f"{SECRET}^Jane", PatientID=group)
            else:
                tagged(image, path)
            mask = Image.open(next((table.parent / "masks").glob(f"case{number // 2:03d}{'ab'[number % 2]}*")))
            if number % 7:
                (mask if number % 5 else mask.resize((9, 20))).save(self.masks / f"{path.stem}.png")
            split = ("train", "train", "val", "test")[(number // 2 + (number == 5)) % 4]
            rows.append({"path": path, "label": row["label"], "group": group, "split": split})
        self.image, faulty = rows[0]["path"], [root / "images" / f"{SECRET}-{name}" for name in "abcd"]
        self.odd_dicom = write_dicom(faulty[0].with_suffix(".dcm"), np.zeros((8, 8), np.uint8))
        self.odd_dicom.write_bytes(
            self.odd_dicom.read_bytes().replace(b"MONOCHROME2", SECRET.upper().encode() * 2 + b"X")
        )
        faulty[1].with_suffix(".png").write_bytes(self.image.read_bytes()[:300])
        shutil.copy(self.image, faulty[2].with_suffix(".png"))
        rows += [
            rows[-1] | {"path": path} for path in (self.odd_dicom, *(one.with_suffix(".png") for one in faulty[1:]))
        ]
        for number, row in enumerate(rows):
            row |= {
                "path": str(row["path"].relative_to(root)),
                "lower": row["group"].lower(),
                "suffixed": f"{row['group']}_left",
                "prefixed": f"mrn{row['group']}",
                "remark": f"twin of {SECRET}-004" if number == 0 else "none",
                "age": 20 + number % 50,
            }
        joined, groups = root / f"{SECRET}-patients.csv", sorted({row.pop("group") for row in rows})
        del groups[-2]
        write_csv(self.table, rows)
        patients = [{"lower": one.lower(), "group": one, "joined": f"{one}/b", "sex": "f"} for one in groups]
        write_csv(joined, patients)
        self.data = [self.table, "--join", joined, "--join-on", "lower", "--images", root]
        self.kept = ["--keep-columns", ",".join(ID_COLUMNS + OTHER_COLUMNS)]


@pytest.fixture(scope="module")
def planted(table, tmp_path_factory):
    return Planted(tmp_path_factory.mktemp("planted") / f"{SECRET}-ward", table)


def compare_masks(planted, run):
    """One row needs a run of its own, and one fails with a path in its reason."""
    sources = ["--sources", "attention,adsl", "--classifiers", planted.root / "nonesuch"]
    return ["segment", "compare", run, "--masks", planted.masks, *sources, *SEGMENTER]


@pytest.fixture(scope="module")
def named_run(planted, quick_flags, tmp_path_factory):
    """The control: without the flag. Shared, so copy it before changing it."""
    run = tmp_path_factory.mktemp("control") / "run"
    with pytest.MonkeyPatch.context() as patch:
        for page in ("page", "masks"):
            patch.setattr(f"lookalike.report.{page}.publish", lambda plot, stem: "")
        for arguments in (
            ["run", *planted.data, *planted.kept, "-o", run, *quick_flags],
            ["segment", "train", run, "--masks", planted.masks, *SEGMENTER],
            ["segment", "evaluate", run, "--masks", planted.masks],
            compare_masks(planted, run),
            ["audit", run],
        ):
            main(list(map(str, arguments)))
    return run


def test_by_default_only_working_records_hold_names(named_run, planted, tmp_path, command):
    assert naming_files(named_run, but=WORKING_RECORDS) == HIDDEN_ON_REQUEST
    assert {"config.toml", "split.csv"} <= naming_files(named_run)
    warnings = RunFolder(named_run).read_manifest().warnings
    for words in ("could not be read", "more than one label", "groups lie in more than one split"):
        assert any(words in warning and has_name(warning) for warning in warnings), words
    command("explain", named_run, planted.image, planted.image, "-o", tmp_path / "why.pdf")
    compressed = PngInfo()
    compressed.add_text("Author", SECRET * 3, zip=True)
    Image.new("L", (1, 1)).save(png := io.BytesIO(), "PNG", pnginfo=compressed)
    for content in ((tmp_path / "why.pdf").read_bytes(), b'"data:;base64,%b"' % base64.b64encode(png.getvalue())):
        assert has_name(content) and SECRET.encode() not in content.lower()
    assert not has_name(f'"data:;base64,{SECRET}AAA"')


@pytest.mark.usefixtures("undrawn_plots")
def test_no_result_holds_a_name_without_the_flag(named_run, planted, tmp_path, command):
    run, out = shutil.copytree(named_run, tmp_path / SECRET), tmp_path / "out"
    pattern = ["--group-pattern", f"({SECRET.upper()}[0-9]+)"]
    later = ["run", planted.table, *pattern, "--start-from", run, "-o", tmp_path / "later", "--steps", 8]
    for arguments in (
        ["evaluate", run, *planted.data, "--by", "age,sex", "-o", out],
        ["segment", "evaluate", run, "--masks", planted.masks],
        ["segment", "evaluate", run, *planted.data, "--masks", planted.masks],
        later,
    ):
        assert not has_name(json.dumps(command(*arguments, "--json").json())), arguments
    # The name of the run's folder stands in the report's title and header, and nowhere else.
    assert naming_files(out) == {"predictions.csv", "report.html"}
    report = (out / "report.html").read_text()
    assert not has_name(report.replace(f"Report: {SECRET}</title>", "").replace(f"run: <b>{SECRET}</b>", ""))
    assert naming_files(tmp_path / "later", but=WORKING_RECORDS) <= HIDDEN_ON_REQUEST
    for column in ("suffixed", "prefixed:each", "joined"):
        command("evaluate", run, "--by", column).refused("may be ids")
    by_remark = command("evaluate", run, "--by", "remark", "--no-report", "--json")
    assert list(by_remark.json()["subgroups"]["remark"]["values"]) == ["number 1"]


@pytest.mark.usefixtures("no_plots")
def test_the_results_of_an_earlier_release_lose_their_names_when_they_are_rewritten(
    named_run, planted, tmp_path, command
):
    run = shutil.copytree(named_run, tmp_path / "run")
    masks = json.loads((run / "mask-metrics.json").read_text())
    for arguments in (["evaluate", run], ["segment", "evaluate", run, "--masks", planted.masks]):
        old = masks | {"format_version": 1, "unusable_masks": {f"/{SECRET}.png": f"no mask of {SECRET}"}}
        (run / "mask-metrics.json").write_text(json.dumps(old))
        (run / "report.html").write_text(f"<h1>{SECRET}</h1><!-- masks --><!-- end of masks -->")
        assert command(*arguments).code == 0
        assert naming_files(run, but=WORKING_RECORDS) == HIDDEN_ON_REQUEST


def test_no_command_writes_or_prints_a_name_for_a_run_that_hides_them(planted, quick_flags, tmp_path, command):
    def succeeds_without_a_name(*arguments):
        outcome = command(*arguments)
        assert outcome.code == 0, outcome.err
        assert not has_name(outcome.out), arguments

    run, training = tmp_path / "run", [*planted.data, *planted.kept, *quick_flags]
    with pytest.MonkeyPatch.context() as patch:  # `evaluate` would replace these plots before they are searched.
        patch.setattr("lookalike.report.page.report_plots", lambda *_: {})
        succeeds_without_a_name("run", *training, "-o", run, "--hide-names", "--json")
    for arguments in (
        ["train", *training, "-o", run, "--resume"],
        ["evaluate", run, "--by", "age,sex", "--json"],
        ["evaluate", run, *planted.data, "--by", "age", "-o", run / "other", "--json"],
        ["segment", "train", run, "--masks", planted.masks, *SEGMENTER, "--json"],
        ["segment", "evaluate", run, "--masks", planted.masks, "--json"],
        ["segment", "evaluate", run, *planted.data, "--masks", planted.masks, "--json"],
        [*compare_masks(planted, run), "--json"],
        ["index", run, *planted.data],
        ["inspect", *planted.data, "-o", run / "inspection.html", "--overwrite"],
        ["cluster", run, planted.table, "-k", 2],
        ["explain", run, planted.image, planted.image, "-o", run / "why.pdf", "--json"],
    ):
        succeeds_without_a_name(*arguments)
    assert command("audit", run).code == 0
    naming = naming_files(run)
    matched = [{name for name in naming if fnmatch(name, pattern)} for pattern in WORKING_RECORDS]
    assert all(matched) and naming == set().union(*matched)
    assert len(list(run.glob("figures/*.pdf"))) > 5
    report = (run / "report.html").read_text(encoding="utf-8")
    assert all(words in report for words in ("3 of 124 images could not be read", "train with --split none"))
    assert "no mask" in json.loads((run / "mask-metrics.json").read_text())["unusable_masks"].values()
    assert not has_name(served(run, planted))


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("marked", [True, False], ids=["marked", "as 0.1.0 stored them"])
def test_evaluate_hides_the_names_of_earlier_pages_for_good(marked, named_run, planted, tmp_path, command):
    run = shutil.copytree(named_run, tmp_path / "run")
    if not marked:
        facts = json.loads((run / "lookalike-run.json").read_text())
        del facts["without_names"]
        facts["format_version"] = 1
        facts["warnings"] = [
            f"3 of 124 images could not be read and are skipped: /{SECRET}/a.png (damaged or truncated: {SECRET}).",
            f"Only one sheet of the workbook is read: {SECRET}, and not {SECRET} 2.",
        ]
        (run / "lookalike-run.json").write_text(json.dumps(facts))
        assert "still show names" in command("evaluate", run, "--on", "val", "--hide-names").err
        assert "still show names" in command("evaluate", run, *planted.data, "--hide-names").err
    for flags in (["--hide-names"], []) if marked else (["--hide-names"],):
        assert command("evaluate", run, *flags).code == 0
        assert naming_files(run, but=WORKING_RECORDS) == set()
    assert command("train", "-o", run, "--resume", "--hide-names").code == 0
    before, after = ((one / "inspection.html").read_text(encoding="utf-8") for one in (named_run, run))
    assert after.count("<figure") == before.count("<figure") > 0
    assert "3 of 124 images could not be read" in after and "damaged or truncated" in after


@pytest.mark.usefixtures("no_plots")
def test_what_the_first_release_left_unhidden_goes_also_after_another_command(named_run, planted, tmp_path, command):
    run = shutil.copytree(named_run, tmp_path / "run")
    facts = json.loads((run / "lookalike-run.json").read_text())
    del facts["without_names"]
    facts["asked"]["data"]["hide_names"], facts["format_version"] = True, 1
    (run / "lookalike-run.json").write_text(json.dumps(facts))
    assert command("relocate", run, planted.root).code == command("evaluate", run).code == 0
    assert naming_files(run, but=WORKING_RECORDS) == set()
    assert "From now on" not in command("evaluate", run).err


def test_inspect_hides_names_in_its_page_and_its_result(planted, tmp_path, command):
    (tmp_path / f"{SECRET}.csv").write_text(f"path,{SECRET}\n{planted.image},1\n")
    folder = tmp_path / SECRET
    for number, name in enumerate(("a/X1.png", "a/X1_mask.png", "b/X/X2.png", "X3.png", "a/X4.xyz", "X/X.xyz")):
        tagged(scene(number), image := tmp_path / "image.png")
        os.renames(image, folder / name.replace("X", SECRET))
    sources = planted.data, [folder], [planted.image.parent], [tmp_path / f"{SECRET}.csv"]
    for source in sources:
        found = {}
        for flags in ([], ["--hide-names"]):
            outcome = command("inspect", *source, "-o", tmp_path / "page.html", "--overwrite", "--json", *flags)
            assert has_name((tmp_path / "page.html").read_bytes()) == has_name(outcome.out) == (not flags)
            found[bool(flags)] = outcome.json()
        for key in ("unreadable", "reasons", "duplicates", "label_conflicts", "leaks"):
            assert len(found[True][key]) == len(found[False][key])


def test_a_finished_comparison_holds_no_name_at_all(planted, quick_flags, tmp_path, command, monkeypatch):
    out = tmp_path / "out"
    monkeypatch.setattr("lookalike.report.comparison.publish", lambda plot, stem: "")
    (tmp_path / "rows.toml").write_text(f'[broken]\nmethod = "single"\nobjective.loss.name = "{SECRET}"\n')
    grid = ["--methods", "single", "--variants", tmp_path / "rows.toml", "--seeds", 1]
    arguments = ["compare", *planted.data, "-o", out, *grid, *quick_flags]
    control = command(*arguments, "--json").json()
    assert control["failures"] and not has_name(json.dumps(control))
    monkeypatch.setattr("lookalike.report.page.publish", lambda plot, stem: "")
    assert command("evaluate", next(out.glob("cells/single-*"))).code == 0
    records = {"config.toml", "split.csv", *HIDDEN_ON_REQUEST}
    assert naming_files(out) and naming_files(out, but=[f"cells/*/{name}" for name in records]) == set()

    # With the flag; scored on another split without training again; with the flag from the start.
    for flags in (["--hide-names"], ["--on", "val", "--json"], ["--overwrite", "--hide-names", "--json"]):
        if "--overwrite" in flags:
            monkeypatch.undo()
        outcome = command(*arguments, *flags)
        assert (outcome.code, has_name(outcome.out), naming_files(out)) == (0, False, set())
        assert "broken" in outcome.out and "single, seed 0, failed" not in outcome.err
        assert ("is already done" in outcome.err) == (flags == ["--hide-names"])
    assert outcome.json()["rows"][1]["values"]["map_at_r"] == control["rows"][1]["values"]["map_at_r"]
    command(*arguments, "--split", "none").refused("other settings", "data.split")


def client_of(run, hide_names=False):
    return TestClient(create_app(open_service(run, hide_names), None), base_url="http://localhost")


def served(run, planted, hide_names=False):
    """The answer of every route, with its headers, and some refusals."""
    client, image = client_of(run, hide_names), planted.image.read_bytes()
    found = client.post("/api/search?k=200", content=image)
    case = found.json()["neighbours"][0]["id"]
    routes = ["info", *(f"cases/{case}{end}" for end in ("", "/preview", "/image", "/image?mask=true"))]
    routes += [
        "cases?by=label",
        "layout",
        "scale",
        *(f"cases/{case}/{end}" for end in ("search?per_class=2", "display")),
    ]
    answers = [found, client.get("/"), client.get("/openapi.json"), *(client.get(f"/api/{one}") for one in routes)]
    answers += [client.post(f"/api/{route}", content=image) for route in (f"explain/{case}", "view", "mask")]
    assert {answer.status_code for answer in answers} == {200}
    refusals = [client.post("/api/search", content=planted.odd_dicom.read_bytes())]
    refusals += [client.post("/api/search", content=image, params={"where": f"{one}{SECRET}"}) for one in ("", "age>")]
    assert {answer.status_code for answer in refusals} == {400}
    return b"".join(answer.content + str(answer.headers.raw).encode() for answer in answers + refusals)


def test_the_server_hides_names_in_every_answer(named_run, planted):
    assert has_name(served(named_run, planted))
    assert not has_name(served(named_run, planted, hide_names=True))


def test_the_server_keeps_other_columns_and_confirms_no_guess(named_run, planted, tmp_path, capfd):
    run, image = shutil.copytree(named_run, tmp_path / SECRET), planted.image.read_bytes()
    shown, hiding = client_of(run), client_of(run, hide_names=True)
    assert list(hiding.get("/api/info").json()["filters"]) == ["label", *OTHER_COLUMNS]
    for guess in (*({"where": f"{one}=x"} for one in ("GROUP", *ID_COLUMNS)), {"exclude_group": "x"}):
        assert "Names are hidden" in hiding.post("/api/search", content=image, params=guess).text
    assert "A box is left" in hiding.post("/api/search?box=1", content=image).text
    guessed = f"/api/cases/{case_id(planted.image)}"
    assert [client.get(guessed).status_code for client in (shown, hiding)] == [200, 404]
    ids = [set(client.get("/api/layout").json()["ids"]) for client in (shown, hiding)]
    assert len(ids[0]) == len(ids[1]) and not ids[0] & ids[1]

    (run / "gallery/gallery.json").write_text("damaged")
    assert [has_name(client.get("/api/info").content) for client in (shown, hiding)] == [True, False]
    assert "gallery.json" in capfd.readouterr().err


def test_a_mark_survives_copying_and_storing_and_text_without_one_is_withheld(tmp_path):
    message, run = Message("2 files: both odd. Mend them.", [f"{SECRET}: a", "b"]), RunFolder(tmp_path)
    run.write_manifest(Manifest(warnings=[message]))
    assert json.loads(run.marker.read_text())["warnings"] == [
        f"2 files: both odd. Mend them. This concerns: {SECRET}: a, b."
    ]
    error = pickle.loads(pickle.dumps(LookalikeError(message)))
    for again in (copy.deepcopy(message), message_of(error), *run.read_manifest().warnings):
        assert (again, without_names(again)) == (message, "2 files: both odd. Mend them.")
    assert not has_name(without_names(message_of(LookalikeError(f"{SECRET} is odd."))))
