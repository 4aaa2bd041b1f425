import json

import matplotlib
import pytest
from fastapi.testclient import TestClient
from matplotlib.figure import Figure

import lookalike
from lookalike.data.class_names import ClassNames
from lookalike.report import drawing
from lookalike.report.drawing import PlotLabels, as_png, style
from lookalike.server.app import create_app
from lookalike.server.serving import open_service

NAMES = {"mel": "Melanoma, invasive", "nv": "Naevus (Zoë)"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('label,name\nmel,"Melanoma, invasive"\nnv,Naevus (Zoë)\n', "utf-8"),
        ("Our classes\n\nFull Name;Class;n\nMelanoma, invasive;MEL;1\n\nNaevus (Zoë);nv;2\n", "utf-16"),
    ],
)
def test_names_come_from_a_table_as_from_pairs(text, encoding, tmp_path):
    (tmp_path / "names.csv").write_text(text, encoding=encoding)
    for given in (tmp_path / "names.csv", "mel=Melanoma, invasive, NV = Naevus (Zoë)", NAMES):
        assert ClassNames.given(given).of(["mel", "nv", "df"]) == NAMES


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("Melanoma,Naevus", "pairs such as"),
        ("a=X,b=X", "several classes"),
        ("a=X,A=Y", "two names"),
        ("no.csv", "exist"),
    ],
)
def test_unclear_names_are_refused(given, words):
    with pytest.raises(lookalike.LookalikeError, match=words):
        ClassNames.given(given)


def test_every_page_and_plot_uses_the_names_and_data_keep_the_labels(table, quick, tmp_path, monkeypatch):
    drawn = {}

    def note_texts(plot, stem):
        drawn[stem.name] = " ".join(text.get_text() for text in plot.findobj(matplotlib.text.Text))
        return ""

    monkeypatch.setattr("lookalike.report.page.publish", note_texts)
    names = {"plain": "<i>Even</i>", "ringed": "Annular", "dotted": "Stippled", "striped": "Banded"}
    model = lookalike.run(table, tmp_path, class_names=names, **quick)
    lookalike.audit(model)
    for plot in ("mistakes", "roc", "confusion", "tsne", "successes", "attention"):
        assert not any(label in drawn[plot] for label in names) and any(one in drawn[plot] for one in names.values())
    for page in ("report.html", "inspection.html", "audit/audit.html", "model-card.md"):
        text = (tmp_path / page).read_text(encoding="utf-8")
        assert "Annular" in text and "ringed" not in text and "<i>" not in text, page
    assert "ringed" in json.loads((tmp_path / "metrics.json").read_text())["per_class"]
    client = TestClient(create_app(open_service(tmp_path), None), base_url="http://localhost")
    assert client.get("/api/info").json()["class_names"] == names

    monkeypatch.setattr("lookalike.report.page.report_plots", lambda *_: {})
    lookalike.evaluate(tmp_path, class_names="ringed=Halo")
    assert all("Halo" in (tmp_path / page).read_text(encoding="utf-8") for page in ("report.html", "inspection.html"))


def test_long_names_stay_distinct():
    sides = [f"adenocarcinoma_of_the_lung_with_pleural_spread_{side}_lower_lobe_T2_N0_M0_stage_Ib" for side in "LR"]
    labels = PlotLabels([*sides, "a " * 200])
    assert labels(sides[0]) != labels(sides[1])
    assert max(len(line) for name in sides for line in labels(name).splitlines()) <= 20
    assert labels("a " * 200).count("\n") == 2


@pytest.mark.filterwarnings("error:Glyph")
def test_letters_that_the_font_lacks_come_from_another_or_get_a_stand_in(monkeypatch, capfd):
    other = f"{matplotlib.get_data_path()}/fonts/ttf/STIXGeneral.ttf"
    monkeypatch.setattr(drawing, "_installed_fonts", lambda: [other])

    def plot():
        labels, figure = PlotLabels(["Ⓐ", "黑色素瘤"]), Figure()
        assert [labels("Ⓐ"), labels("黑色素瘤")] == ["Ⓐ", "class 2"]
        figure.subplots().set_xticks([0, 1], [labels("Ⓐ"), labels("黑色素瘤")])
        return figure

    as_png(plot)
    assert "class 2 is 黑色素瘤" in capfd.readouterr().err
    with style():
        assert matplotlib.rcParams["font.family"] == ["DejaVu Sans"]
