import numpy as np
import pytest
from PIL import Image

from fedtier.common.errors import InputError
from fedtier.data.files import find, limits, read, write_parts
from fedtier.data.table import Reading
from tests.data.files.cases import cells


def save(path, colour=9, size=(8, 4)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L" if isinstance(colour, int) else "RGB", size, colour).save(path)


def test_folders_name_class_device_and_site(tmp_path):
    save(tmp_path / "north/cam/cat/1.png")
    save(tmp_path / "north/cam/dog/1.png", (1, 2, 3))
    assert find(str(tmp_path)) == [tmp_path]
    table = read(tmp_path, Reading(label="Animal"))
    assert cells(table) == {
        "file": ["north/cam/cat/1.png", "north/cam/dog/1.png"],
        "animal": ["cat", "dog"],
        "device": ["cam", "cam"],
        "site": ["north", "north"],
    }
    assert table.tensor[:, :, 0, 0].tolist() == [[9, 9, 9], [1, 2, 3]]
    assert list(read(tmp_path / "north/cam/cat", Reading()).columns) == ["file"]


def test_images_take_the_most_common_size_scaled_down_or_the_one_asked_for(tmp_path):
    for name, size in (("a", (10, 10)), ("b", (256, 128)), ("c", (256, 128))):
        save(tmp_path / f"{name}.png", (5, 5, 5), size)
    assert read(tmp_path, Reading()).tensor.shape == (3, 1, 32, 64)
    assert read(tmp_path / "a.png", Reading(image=(3, 6, 7))).tensor.shape == (1, 3, 6, 7)


def test_a_photo_is_turned_as_its_exif_says(tmp_path):
    exif = Image.Exif()
    exif[274] = 6  # a quarter turn clockwise
    Image.fromarray(np.array([[1, 2, 3], [4, 5, 6]], np.uint8)).save(tmp_path / "a.png", exif=exif)
    assert read(tmp_path, Reading()).tensor.tolist() == [[[[4, 1], [5, 2], [6, 3]]]]


def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path):
    Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)).save(tmp_path / "a.png")
    assert read(tmp_path, Reading()).tensor.ravel().tolist() == [0, 128, 255]


def test_every_unusable_image_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PIXELS", 100)
    save(tmp_path / "large.png", size=(11, 10))
    (tmp_path / "broken.jpg").write_text("no image")
    with pytest.raises(InputError, match=r"(?s)broken.jpg: cannot be read.*large.png: larger than the limit"):
        read(tmp_path, Reading())


def test_an_image_outside_the_class_folders_is_refused(tmp_path):
    for name in ("cat/1.png", "cat/2.png", "stray.png"):
        save(tmp_path / name)
    with pytest.raises(InputError, match=r"stray\.png"):
        read(tmp_path, Reading())


def test_a_part_of_a_folder_reads_back_with_its_images(tmp_path):
    save(tmp_path / "in/01/1.png", 1)
    save(tmp_path / "in/=b/1.png", 2)
    reading = Reading(spelt=frozenset({"label"}), skipped=frozenset({"file"}))
    write_parts([read(tmp_path / "in", reading)], reading, {tmp_path / "part.npz": [1, 0]})
    part = read(tmp_path / "part.npz", Reading(spelt=reading.spelt))
    assert cells(part) == {"file": ["=b/1.png", "01/1.png"], "label": ["=b", "01"]}
    assert (part.tensor.dtype, part.tensor[:, 0, 0, 0].tolist()) == (np.uint8, [2, 1])
