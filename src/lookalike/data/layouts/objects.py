"""The data sets of the A-grouping and DiVA papers, each with other classes in test than in training."""

from pathlib import Path

from scipy.io import loadmat

from lookalike.data.layouts.layout import Layout, mentions, table_of, words_of
from lookalike.data.tables.cells import Cells

_HEADER = ["path", "label", "split"]
_TRAINING_BIRDS, _TRAINING_CARS = 100, 98


def _cub(found: list[Path]) -> Cells:
    """Its own train_test_split.txt is for classification, and no paper on metric learning uses it."""
    files, classes, names = (
        {words[0]: words[1] for words in words_of(found[0].with_name(name))}
        for name in ("images.txt", "image_class_labels.txt", "classes.txt")
    )
    rows = [
        (f"images/{path}", names[classes[number]], "train" if int(classes[number]) <= _TRAINING_BIRDS else "test")
        for number, path in files.items()
    ]
    return table_of(found[0], _HEADER, rows)


def _is_cub(file: Path) -> bool:
    names = file.with_name("classes.txt")
    return names.exists() and file.with_name("image_class_labels.txt").exists() and mentions(names, "Albatross")


def _cars(found: list[Path]) -> Cells:
    index = loadmat(found[0], simplify_cells=True)
    rows = [
        (
            car["relative_im_path"],
            index["class_names"][car["class"] - 1],
            "train" if car["class"] <= _TRAINING_CARS else "test",
        )
        for car in index["annotations"]
    ]
    return table_of(found[0], _HEADER, rows)


def _products(found: list[Path]) -> Cells:
    rows = [
        (path, product, file.stem.removeprefix("Ebay_"))
        for file in found
        for _, product, _, path in words_of(file)
        if product != "class_id"
    ]
    return table_of(found[0], _HEADER, rows)


LAYOUTS = [
    Layout("CUB-200-2011", ("images.txt",), _cub, unseen_classes=True, confirms=_is_cub),
    Layout("Cars196", ("cars_annos.mat",), _cars, unseen_classes=True),
    Layout("Stanford Online Products", ("Ebay_train.txt", "Ebay_test.txt"), _products, unseen_classes=True),
]
