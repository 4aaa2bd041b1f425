"""Images in memory give what their files give."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import scene
from PIL import Image
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import lookalike
from lookalike import LookalikeError


@pytest.fixture(scope="module")
def model(finished_run):
    return lookalike.load(finished_run)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    scene(0).save(path := tmp_path_factory.mktemp("images") / "scene.png")
    return path


def tensor_of(path):
    return torch.tensor(np.array(Image.open(path))).permute(2, 0, 1)


FORMS = {
    "bytes": lambda path: path.read_bytes(),
    "PIL": Image.open,
    "RGBA": lambda path: Image.open(path).convert("RGBA"),
    "array": lambda path: np.asarray(Image.open(path)),
    "channels first": lambda path: tensor_of(path).numpy(),
    "int64": lambda path: np.asarray(Image.open(path)).astype(np.int64),
    "floats to 1": lambda path: np.asarray(Image.open(path)) / 255,
    "floats to 255": lambda path: np.asarray(Image.open(path), np.float32),
    "tensor": tensor_of,
    "tensor with gradients": lambda path: (tensor_of(path) / 255).requires_grad_(),
    "batch": lambda path: tensor_of(path)[None],
    "Series": lambda path: pd.Series([path], index=[7]),
    "array of paths": lambda path: np.array([str(path)]),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_files_embedding(model, file, form):
    np.testing.assert_allclose(model.embed(form(file)), model.embed(file), atol=1e-6)


def test_forms_mix_in_a_list_and_serve_every_method(model, file, pictures):
    mixed = [FORMS[name](file) for name in ("bytes", "PIL", "tensor")]
    np.testing.assert_allclose(model.embed(mixed), model.embed([file] * 3), atol=1e-6)
    np.testing.assert_allclose(model.predict(mixed).probabilities, model.predict([file] * 3).probabilities, atol=1e-5)
    assert model.explain(mixed[1], pictures[0]).similarity == pytest.approx(model.explain(file, pictures[0]).similarity)
    found, expected = model.search(mixed, 3), model.search(file, 3)
    assert [row["path"] for row in found] == [row["path"] for row in expected] * 3
    assert [row["query"] for row in found[::3]] == ["image 1", "image 2", "image 3"]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_grey_arrays_are_shown_as_their_files_are(model, tmp_path, dtype):
    values = (np.asarray(scene(1).convert("L"), dtype) // 2 + 20) * (1 if dtype == np.uint8 else 9)
    Image.fromarray(values).save(tmp_path / "grey.png")
    forms = [values, values[..., None], values[None], Image.open(tmp_path / "grey.png")]
    np.testing.assert_allclose(model.embed(forms), model.embed([tmp_path / "grey.png"] * 4), atol=1e-6)


def test_a_turned_photograph_is_set_upright(model, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    scene(2).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_allclose(
        model.embed(Image.open(tmp_path / "turned.png")), model.embed(tmp_path / "turned.png"), atol=1e-6
    )


def test_colours_that_resampling_took_beyond_white_are_clipped(model):
    bright = np.random.default_rng(0).uniform(0.2, 1.1, (20, 20, 3))
    np.testing.assert_allclose(model.embed(bright), model.embed(bright.clip(0, 1)), atol=1e-6)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.random.default_rng(0).normal(size=(3, 20, 20)), "normalised"),
        (np.random.default_rng(0).uniform(0, 2.6, (3, 20, 20)), "normalised"),
        (np.full((20, 20), np.nan), "NaN"),
        (np.zeros((7, 20, 20), np.uint8), "as a list"),
        (np.zeros(20, np.uint8), "shape"),
        (np.zeros((0, 20, 3), np.uint8), "shape"),
        (b"no image", "image 1"),
        ([None], "NoneType"),
        ({"path": "secret"}, "dict"),
        (io.BytesIO(b"secret"), "BytesIO"),
        (pd.DataFrame({"path": ["secret"]}), "column of paths"),
    ],
)
def test_what_is_no_image_is_refused(model, image, cause):
    with pytest.raises(LookalikeError, match=cause) as refusal:
        model.embed(image)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("shape", [(5, 20, 20), (5, 20, 20, 3)])
def test_the_advice_for_a_clip_in_one_array_works(model, shape):
    clip = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with pytest.raises(LookalikeError, match=r"`\[list\(array\)\]`.* one case.*`list\(array\)`"):
        model.embed([clip])
    assert [len(model.embed(images)) for images in ([list(clip)], list(clip))] == [1, 5]


def test_a_notebook_draws_searches_and_explanations(model, pictures):
    why, rows = model.explain(Image.open(pictures[0]), pictures[1]), model.search(pictures[0], 3)
    for result in (why, rows):
        assert Image.open(io.BytesIO(result._repr_png_())).width > 400
    assert pickle.loads(pickle.dumps(rows)) == rows
    assert pickle.loads(pickle.dumps(why)).as_json() == why.as_json()
    assert model.search(pictures[0], where="label=none")._repr_png_() is None


def test_the_module_gives_the_embedding_and_is_a_copy(finished_run, tmp_path):
    model = lookalike.load(finished_run)
    scene(3, model.module.image_size[::-1]).save(tmp_path / "own.png")
    scene(3, (64, 48)).save(tmp_path / "larger.png")
    expected = model.embed([tmp_path / "own.png", tmp_path / "larger.png"])
    own, larger = (torch.tensor(np.array(Image.open(tmp_path / name)))[None] for name in ("own.png", "larger.png"))
    np.testing.assert_allclose(model.module(own).detach()[0], expected[0], atol=1e-5)
    assert model.module(larger).detach().numpy()[0] @ expected[1] > 0.999

    model.module(own)[0, 0].backward()
    torch.optim.SGD([one for one in model.module.parameters() if one.requires_grad], lr=1).step()
    assert not np.allclose(model.module(own).detach()[0], expected[0], atol=1e-3)
    np.testing.assert_allclose(model.embed(tmp_path / "own.png")[0], expected[0], atol=1e-6)
    with pytest.raises(LookalikeError, match="B, H, W, 3"):
        model.module(own.permute(0, 3, 1, 2))


@pytest.mark.parametrize("as_path", [True, False])
def test_the_embedder_works_in_scikit_learn(model, table, as_path):
    cases = pd.read_csv(table)
    paths = [table.parent / path for path in cases["path"]]
    pipeline = clone(make_pipeline(lookalike.Embedder(model.path if as_path else model), LogisticRegression()))
    expected = cross_val_score(LogisticRegression(), model.embed(paths), cases["label"], cv=3)
    for rows in (paths, pd.DataFrame({"path": paths})):
        np.testing.assert_allclose(cross_val_score(pipeline, rows, cases["label"], cv=3), expected)
    frame = lookalike.Embedder(model).set_output(transform="pandas").fit_transform(np.zeros((2, 30, 30), np.uint8))
    assert frame.shape == (2, 32)


def test_a_backbone_alone_gives_its_class_token(tiny_dinov2, tmp_path):
    from transformers import Dinov2Model

    scene(4, (56, 56)).save(tmp_path / "a.png")
    model = lookalike.from_backbone(tiny_dinov2, image_size=56)
    mean, std = (torch.tensor(own)[:, None, None] for own in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    token = Dinov2Model.from_pretrained(tiny_dinov2)(((tensor_of(tmp_path / "a.png") / 255 - mean) / std)[None])
    expected = torch.nn.functional.normalize(token.pooler_output).detach()
    np.testing.assert_allclose(model.embed(tmp_path / "a.png"), expected, atol=1e-5)
    why = model.explain(tmp_path / "a.png", scene(5))
    assert why.map_a.sum() + why.whole_a == pytest.approx(why.similarity, abs=1e-5)
    with pytest.raises(LookalikeError, match=r"lookalike\.run"):
        model.search(scene(5))
