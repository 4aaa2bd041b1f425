"""The mask editor, by its routes and in a browser, and what becomes of the masks that it accepts."""

import shutil

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from playwright.sync_api import expect
from visiting import Network, check_accessibility, drag, get, rest, results, search_by
from volumes import as_nifti

import lookalike
from lookalike.data.split_file import read_split
from lookalike.gallery.store import case_id
from lookalike.metrics.overlap import dice
from lookalike.segment.accepted import RunLengths, run_lengths
from lookalike.segment.prompts import main_piece
from lookalike.server.app import create_app
from lookalike.server.serving import open_service

pytestmark = pytest.mark.usefixtures("stand_in_for_sam")


@pytest.fixture
def run(segmented_run, tmp_path):
    return shutil.copytree(segmented_run, tmp_path / "run")


def client_of(run, **flags):
    return TestClient(create_app(open_service(run, **flags), None), base_url="http://127.0.0.1")


def decoded(content):
    return RunLengths(**{key: content[key] for key in RunLengths.model_fields}).decoded()[0]


def accept(client, case, mask, **changes):
    content = run_lengths(mask[None]).model_dump() | {"structures": []} | changes
    return client.put(f"/api/cases/{case_id(case.path)}/mask", json=content)


def training_cases(run):
    return [case for case in read_split(run / "split.csv").cases if case.split == "train"]


def test_run_lengths_begin_outside_the_mask():
    masks = np.array([[[1, 1, 0], [0, 0, 1]], [[0, 0, 0], [0, 0, 0]]], bool)
    assert run_lengths(masks).runs == [[0, 2, 3, 1], [6]] and (run_lengths(masks).decoded() == masks).all()


def test_accepted_masks_are_kept_learned_from_exported_and_erased(run, masks, tmp_path, command, monkeypatch):
    monkeypatch.setattr("lookalike.report.masks.publish", lambda plot, stem: "")
    client, cases = client_of(run, edit=True), training_cases(run)[:8:2]
    truths = [np.asarray(Image.open(masks / f"{case.path.stem}_mask.png")) > 0 for case in cases]
    route = f"/api/cases/{case_id(cases[0].path)}/mask"
    predicted = client.get(route).json()
    assert predicted["origin"] == "predicted"
    assert (decoded(predicted) == lookalike.load(run).segment.mask(cases[0].path)).all()
    edits = [accept(client, case, truth).json() for case, truth in zip(cases, truths, strict=True)]
    later = accept(client, cases[0], ~truths[0]).json()
    assert "later edit" in client.delete(f"/api/masks/{edits[0]['number']}").json()["detail"]
    for edit in (later, edits[3]):
        assert client.delete(f"/api/masks/{edit['number']}").status_code == 200
    kept = client_of(run, edit=True).get(route).json()
    assert kept["origin"] == "accepted" and (decoded(kept) == truths[0]).all()

    rows = command("segment", "export", run, "-o", tmp_path / "out", "--json").json()
    written = {row["path"]: np.asarray(Image.open(row["mask"])) > 0 for row in rows}
    assert len(written) == 3 and all((written[str(cases[n].path)] == truths[n]).all() for n in range(3))
    command("segment", "export", run, "-o", cases[0].path.parent / "masks").refused("among the images")

    monkeypatch.setattr("lookalike.segment.prediction.graph_in", lambda *arguments: None)
    train = "segment", "train", run, "--overwrite", "--steps", 1, "--encoder", "none", "--set", "width=2", "--json"
    assert command(*train).json()["masks_learned_from"] == 3
    outcome = command(*train, "--no-accepted")
    assert outcome.json()["masks_learned_from"] == 0 and "learned from 3 masks that this" in outcome.err
    assert command("remove", run, "--case", cases[0].path).code == 0
    log = (run / "mask-edits.jsonl").read_text()
    assert [case.digest in log for case in cases] == [False, True, True, False] and cases[1].path.stem not in log


def test_bad_masks_are_refused_and_nothing_is_kept_without_edit(run):
    client, case, mask = client_of(run, edit=True), training_cases(run)[0], np.zeros((72, 96), bool)
    assert accept(client, case, mask.T).status_code == accept(client, case, mask, structures=["a"]).status_code == 400
    for changes in ({"runs": [[5]]}, {"runs": []}, {"runs": [[-1, 72 * 96 + 1]]}, {"width": 10**6}):
        assert accept(client, case, mask, **changes).status_code == 422
    assert client.get(f"/api/cases/{case_id(case.path)}/mask?number=1").status_code == 400
    assert accept(client_of(run), case, mask).status_code == 403 and not (run / "mask-edits.jsonl").exists()


def test_the_most_doubtful_masks_come_first_and_leave_once_accepted(run):
    client, segment = client_of(run, edit=True), lookalike.load(run).segment
    while (found := client.get("/api/masks/doubts?count=100&more=true").json())["checked"] < found["total"]:
        pass
    cases, doubts = {case_id(case.path): case for case in training_cases(run)}, [c["doubt"] for c in found["cases"]]
    assert doubts == sorted(doubts, reverse=True) and len(doubts) == len(cases)
    # A doubtful mask has many pixels of middling probability for its size.
    ends = [segment.probability(cases[found["cases"][place]["id"]].path) for place in (0, -1)]
    worst, best = ((values * (1 - values)).sum() / values.sum() for values in ends)
    assert worst > best
    accept(client, cases[first := found["cases"][0]["id"]], np.zeros((72, 96), bool))
    assert first not in [one["id"] for one in client.get("/api/masks/doubts").json()["cases"]]


def test_a_box_replaces_only_the_pieces_that_it_touches(run, masks):
    case, old = training_cases(run)[0], np.zeros((72, 96), bool)
    truth = np.asarray(Image.open(masks / f"{case.path.stem}_mask.png")) > 0
    rows, columns = np.nonzero(truth)
    old[:3, :3] = old[-3:, -3:] = old[int(rows.mean()), 5:-5] = True
    box = [(columns.min() - 2) / 96, (rows.min() - 2) / 72, (columns.max() + 3) / 96, (rows.max() + 3) / 72]
    content = run_lengths(old[None]).model_dump() | {
        "box": np.clip(box, 0, 1).tolist(),
        "clicks": [[0.975, 0.975, False]],
    }
    new = decoded(client_of(run, edit=True).post(f"/api/cases/{case_id(case.path)}/correction", json=content).json())
    assert new[:3, :3].all() and not new[-3:, -3:].any() and dice(new[3:], truth[3:]) > 0.8


def on_the_image(page, x, y):
    """The place on the editor's canvas, as fractions, of a pixel of the image, which has 96 × 72."""
    frame = page.locator("#outlined canvas").first.bounding_box()
    scale = min(frame["width"] / 96, frame["height"] / 72)
    return 0.5 + (x - 48) * scale / frame["width"], 0.5 + (y - 36) * scale / frame["height"]


def use(page, tool, *pixels):
    page.get_by_role("button", name=tool, exact=True).click()
    drag(page, page.locator("#outlined canvas").first, *(on_the_image(page, *pixel) for pixel in pixels))


def test_a_mask_is_corrected_accepted_and_undone_on_the_page(run, serve, visit):
    page = visit(f"{(address := serve(run, edit=True))}#view=masks")
    first = page.locator("#unsure .card").first.get_attribute("data-id")
    check_accessibility(page)
    page.locator("#unsure .open").first.click()
    expect(page.locator("#mask-origin")).to_have_text("This is the predicted mask.")
    check_accessibility(page)
    page.click("#clear-mask")
    expect(page.locator("#accept-mask")).to_contain_text("as empty")
    use(page, "Box", (20, 10), (80, 60))
    rest(page)
    expect(page.locator("#accept-mask")).not_to_contain_text("as empty")
    page.keyboard.press("Control+z")
    expect(page.locator("#accept-mask")).to_contain_text("as empty")
    use(page, "Brush", (10, 10), (40, 10))
    use(page, "Eraser", (25, 2), (25, 18))

    # The changes survive a visit to another case, and a click that is still under way is part of what is accepted.
    page.click("#next-mask")
    expect(page.locator("#mask-origin")).to_have_text("This is the predicted mask.")
    page.click("#outlining .close")
    page.locator("#unsure .open").first.click()
    expect(page.locator("#mask-origin")).to_contain_text("Your changes")
    (network := Network(page, "/correction")).mode = "hold"
    use(page, "Click to add", (70, 50))
    page.click("#accept-mask")
    network.release()
    expect(page.locator("#done")).to_contain_text("The mask is accepted.")
    mask = decoded(get(address, f"cases/{first}/mask"))
    assert mask[10, 12] and mask[10, 38] and mask[50, 70] and not mask[10, 25] and mask.sum() < 250
    expect(page.locator("#mask-origin")).to_have_text("This is the predicted mask.")
    assert first not in page.url

    rest(page)
    page.click("#outlining .close")
    page.locator("#accepted").get_by_role("button", name="Undo").click()
    expect(page.locator("#accepted li")).to_have_count(0)
    assert get(address, f"cases/{first}/mask")["origin"] == "predicted"
    page.click("#done .undo")
    expect(page.locator("#accepted-status")).to_contain_text("1 mask accepted")


@pytest.mark.usefixtures("no_plots")
def test_a_box_is_carried_through_the_slices_and_accepted_at_once(tmp_path, quick, serve, visit):
    slices, rows, columns = np.indices((9, 32, 64))
    (tmp_path / "data").mkdir()
    for number in range(3):
        ball = (3 * (slices - 4)) ** 2 + (rows - 16) ** 2 + ((columns - 32) / 2) ** 2 < (8 + number) ** 2
        noise = np.random.default_rng(number).normal(size=ball.shape)
        as_nifti(np.float32(100 - 80 * ball + noise)).to_filename(tmp_path / f"data/{number}.nii")
    run, case = lookalike.run(tmp_path / "data", tmp_path / "run", **quick).path, case_id(tmp_path / "data/0.nii")
    page = visit(f"{(address := serve(run, edit=True))}#outline={case}&image=5")

    def areas():
        return [int(decoded(get(address, f"cases/{case}/mask", number=number)).sum()) for number in range(9)]

    def asks_to_carry_the_ball():
        with page.expect_request(lambda request: "/carry?" in request.url) as sent:
            page.click("#carry")
        rest(page)
        asked = sent.value.post_data_json
        piece = main_piece(decoded(asked | {"runs": asked["runs"][1:2]}), asked["box"])
        return piece[asked["height"] // 2, asked["width"] // 2]

    page.get_by_role("button", name="Accept this slice as empty").click()
    expect(page.locator("#done")).to_contain_text("The mask is accepted.")
    expect(page.locator("#carry")).to_be_disabled()
    page.locator("#outlined canvas").first.press("PageUp")
    expect(page.locator("#mask-origin")).to_contain_text("no mask yet")
    drag(page, page.locator("#outlined canvas").first, (0.32, 0.15), (0.68, 0.85))
    rest(page)

    # A speck beside the ball is chosen if it was worked on last. These carries fail, so that they change nothing.
    (network := Network(page, "/carry?")).mode = "fail"
    for tool in ("Brush", "Click to add"):
        page.get_by_role("button", name=tool, exact=True).click()
        drag(page, page.locator("#outlined canvas").first, (0.5, 0.88))
        rest(page)
        assert not asks_to_carry_the_ball()
        page.click("#undo-step")
        rest(page)
    network.mode = "pass"
    assert asks_to_carry_the_ball()

    # One step takes back the carry on all slices, and leaves the box.
    expect(page.locator("#accept-all")).to_have_text("Accept 4 changed slices")
    page.click("#undo-step")
    expect(page.locator("#done")).to_contain_text("The carry is undone.")
    expect(page.locator("#accept-all")).to_be_hidden()
    expect(page.locator("#mask-origin")).to_contain_text("Your changes")
    page.click("#carry")
    expect(page.locator("#done")).to_contain_text("Mask extended to slices 3 to 7.")
    expect(page.locator("#done")).to_contain_text("accepted before stay as they are")
    expect(page.locator("#clear-mask")).to_have_text("Clear this slice")
    assert not any(areas())
    # The slice that was accepted as empty stays so.
    page.get_by_role("button", name="Accept 4 changed slices").click()
    expect(page.locator("#done")).to_contain_text("4 masks are accepted.")
    found = areas()
    assert [area > 0 for area in found] == [number in (2, 3, 4, 6) for number in range(9)]
    assert found[2] / found[4] == pytest.approx(1 - (6 / 8) ** 2, abs=0.08)
    page.click("#done .undo")
    expect(page.locator("#done")).to_contain_text("4 masks are no longer accepted.")
    assert not any(areas())


def test_the_page_searches_by_the_masks_as_the_command_does(segmented_run, serve, visit):
    query = training_cases(segmented_run)[0].path
    page = visit(f"{(address := serve(segmented_run))}{search_by(query)}")
    results(page)
    page.click("#by-masks")
    expect(page.locator("#results-status")).to_contain_text("the outlined area")
    rows = lookalike.load(segmented_run).search(query, mask="auto", gallery_masks="auto", exclude_own_group=True)
    assert results(page) == [row["path"].rpartition("/")[2] for row in rows]
    why = get(address, f"cases/{case_id(query)}/explain/{case_id(rows[0]['path'])}", mask=True, gallery_masks=True)
    assert why["similarity"] == pytest.approx(rows[0]["similarity"], abs=1e-3) and why["whole_b"] == 0
