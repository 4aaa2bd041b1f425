"""The published index files, with empty files standing in for the images."""

import csv
import shutil
from collections import Counter

import pytest
from helpers import read, scene, touch

import lookalike
from lookalike.config.request import make_request
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.data.splits import assign_splits


def counts(dataset):
    assert not dataset.skipped
    return Counter(one.split for one in dataset.cases), len(set(dataset.labels()))


def lines(file):
    return file.read_text().splitlines()


def classes_of(dataset, split):
    return set(dataset.labels()[dataset.rows(split)])


def test_isic_2019(real_data, tmp_path):
    root = shutil.copytree(real_data / "layouts/isic2019", tmp_path / "isic", copy_function=shutil.copyfile)
    root.chmod(0o700)
    lesions = {
        row["image"]: row["lesion_id"] for row in csv.DictReader(lines(root / "ISIC_2019_Training_Metadata.csv"))
    }
    touch(root, *(f"ISIC_2019_Training_Input/{name}.jpg" for name in lesions))
    dataset = read(root, keep_columns=["sex"])
    assert counts(dataset) == ({"train": 20_000, "test": 5_331}, 8)
    assert {one.path.stem: one.group for one in dataset.cases} == lesions
    tested = Counter(dataset.labels()[dataset.rows("test")])
    assert [tested[name] for name in ("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC")] == [
        1173,
        1816,
        1229,
        325,
        493,
        57,
        59,
        179,
    ]
    assert dataset.kept[dataset.cases[0].path] == {"sex": "female"}


def test_mura(real_data, tmp_path):
    (tmp_path / "MURA-v1.1").mkdir()
    for name, has_header in (("train_image_paths.csv", True), ("valid_image_paths.csv", False)):
        listed = lines(real_data / "layouts/mura" / name)
        touch(tmp_path, *listed[1:])
        (tmp_path / "MURA-v1.1" / name).write_text("\n".join(listed[not has_header :]))
    dataset = read(tmp_path)
    assert counts(dataset) == ({"train": 36_808, "test": 3_197}, 14)
    assert (dataset.cases[0].label, dataset.cases[0].group) == ("XR_SHOULDER_positive", "patient00001")


def test_hyperkvasir(real_data, tmp_path):
    rows = [line.split(";") for line in lines(real_data / "layouts/hyperkvasir/5_fold_split.csv")[1:]]
    touch(
        tmp_path,
        *(f"labeled-images/lower-gi-tract/any/{label.removeprefix('normal-')}/{name}" for name, label, _ in rows),
    )
    assert counts(read(tmp_path)) == ({"": 10_662}, 23)
    touch(tmp_path, f"segmented-images/images/{rows[0][0]}")
    shutil.copy(real_data / "layouts/hyperkvasir/5_fold_split.csv", tmp_path)
    dataset = read(tmp_path)
    assert counts(dataset) == ({"train": 8_540, "test": 2_122}, 23)
    assert "normal-cecum" in dataset.labels()


def test_cub(real_data, tmp_path):
    touch(tmp_path, *(f"images/{line.split()[1]}" for line in lines(real_data / "layouts/cub200/images.txt")))
    for file in (real_data / "layouts/cub200").iterdir():
        shutil.copy(file, tmp_path)
    dataset = read(tmp_path)
    assert counts(dataset) == ({"train": 5_864, "test": 5_924}, 200)
    assert max(classes_of(dataset, "train")).startswith("100.")


def test_cars(real_data, tmp_path):
    touch(tmp_path, *(f"car_ims/{number:06d}.jpg" for number in range(1, 16_186)))
    shutil.copy(real_data / "layouts/cars196/cars_annos.mat", tmp_path)
    dataset, settings = read(tmp_path), make_request({"data": {"source": str(tmp_path)}}).data
    assert counts(dataset) == ({"train": 8_054, "test": 8_131}, 196)
    assign_splits(dataset, settings)
    assert [len(classes_of(dataset, split)) for split in ("train", "val", "test")] == [83, 15, 98]
    assert len(dataset.rows("test")) == 8_131


def test_online_products_keep_their_own_uneven_halves(tmp_path):
    for split, products in (("train", range(1, 9)), ("test", range(9, 13))):
        rows = [(product, f"bicycle_final/{product}_{shot}.JPG") for product in products for shot in range(3)]
        touch(tmp_path, *(path for _, path in rows))
        text = "".join(f"1 {product} 1 {path}\n" for product, path in rows)
        (tmp_path / f"Ebay_{split}.txt").write_text(f"image_id class_id super_class_id path\n{text}")
    dataset = read(tmp_path)
    assign_splits(dataset, make_request({"data": {"source": str(tmp_path)}}).data)
    assert classes_of(dataset, "test") == {"9", "10", "11", "12"}
    assert len(classes_of(dataset, "val") - classes_of(dataset, "train")) == 2
    (tmp_path / "Ebay_test.txt").write_text("not a list")
    with pytest.raises(lookalike.LookalikeError, match="not as published"):
        read(tmp_path)


def test_ham10000(tmp_path):
    touch(tmp_path, "HAM10000_images_part_1/ISIC_1.jpg", "HAM10000_images_part_2/ISIC_2.jpg")
    (tmp_path / "HAM10000_metadata").write_text(
        "lesion_id,image_id,dx,dx_type\nHAM_1,ISIC_1,nv,histo\nHAM_1,ISIC_2,nv,histo\n"
    )
    assert [(one.label, one.group) for one in read(tmp_path).cases] == [("nv", "HAM_1")] * 2


def test_isic_2018(tmp_path):
    for number, part in enumerate(("Training", "Validation")):
        for name in (
            f"Task1-2_{part}_Input/ISIC_{number}.jpg",
            f"Task1_{part}_GroundTruth/ISIC_{number}_segmentation.png",
        ):
            touch(tmp_path, f"ISIC2018_{name}")
            scene(number).save(tmp_path / f"ISIC2018_{name}")
    facts = lookalike.inspect(tmp_path)
    assert (facts["images"], facts["classes"], facts["splits"]) == (2, {}, {"train": 1, "val": 1})

    truth = "ISIC2018_Task3_Training_GroundTruth"
    touch(tmp_path, "ISIC2018_Task3_Training_Input/ISIC_5.jpg", f"{truth}/LICENSE.txt")
    (tmp_path / truth / f"{truth}.csv").write_text("image,MEL,NV,AKIEC\nISIC_5,0.0,0.0,1.0\n")
    (tmp_path / "ISIC2018_Task3_Training_LesionGroupings.csv").write_text("image,lesion_id\nISIC_5,HAM_7\n")
    assert [(one.label, one.group, one.split) for one in read(tmp_path).cases] == [("AKIEC", "HAM_7", "train")]
    with pytest.raises(lookalike.LookalikeError, match="the one that you mean"):
        read_dataset(DataSettings(source=str(tmp_path)), labelled=False)
