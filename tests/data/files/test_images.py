import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedtier.common.errors import InputError
from fedtier.data.files import find, limits, read, write_parts
from fedtier.data.table import Reading
from tests.data.files.cases import cells
from tests.ward import rows_of, succeed, train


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


UPRIGHT = np.arange(0, 240, 40, np.uint8).reshape(2, 3).repeat(8, 0).repeat(8, 1)
# How each orientation stores it, by where the standard puts the first row and the first column.
STORED = [UPRIGHT, UPRIGHT[:, ::-1], UPRIGHT[::-1, ::-1], UPRIGHT[::-1]]
STORED += [UPRIGHT.T, UPRIGHT.T[::-1], UPRIGHT.T[::-1, ::-1], UPRIGHT.T[:, ::-1]]


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *(("a.tif", mode, {}) for mode in ("L", "P", "RGB", "RGBA", "I;16", "I", "F")),
        *(("a.tif", mode, {"compression": "tiff_lzw"}) for mode in ("L", "I;16")),
        ("a.png", "I;16", {}),
        ("a.jpg", "L", {"quality": 100}),
        ("a.webp", "RGB", {"lossless": True}),
    ],
)
def test_every_orientation_is_read_upright(tmp_path, name, mode, options):
    for orientation, stored in enumerate(STORED, 1):
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(stored).convert(mode).save(tmp_path / name, exif=exif, **options)
        assert read(tmp_path, Reading()).tensor.tolist() == [[UPRIGHT.tolist()]], orientation


@pytest.mark.parametrize(
    ("ending", "stored"),
    [
        ("png", lambda pixels: pixels.astype(np.uint16)),
        ("tif", lambda pixels: (pixels + 30_000).astype(np.uint16)),
        ("tif", lambda pixels: (pixels * 10**5 - 10**6).astype(np.int32)),
        ("tif", lambda pixels: (pixels / 1000).astype(np.float32)),
    ],
)
def test_images_of_any_depth_train_and_are_predicted_alike_alone(cli, ending, stored):
    rng = np.random.default_rng(0)
    for number in range(120):
        Path(f"in/{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 40, (6, 5)) + 40 * (number % 2)  # only the brightness tells
        Image.fromarray(stored(pixels)).save(f"in/{number % 2}/{number:03}.{ending}")
    assert train(cli, {"data.source": "in", "topology.devices": 2})["accuracy"] == 1
    together = rows_of(succeed(cli, "predict", "run", "in", "--probabilities").stdout)[0]
    (alone,) = rows_of(succeed(cli, "predict", "run", f"in/0/000.{ending}", "--probabilities").stdout)
    assert float(alone["probability_0"]) == pytest.approx(float(together["probability_0"]), abs=1e-5)
    succeed(cli, "split", "trial.toml", "--out", "out", "--share-rows")
    parts = rows_of(succeed(cli, "predict", "run", "out/test.npz").stdout)
    assert [row["prediction"] for row in parts] == [row["label"] for row in parts]


def test_sixteen_bit_colour_keeps_its_low_bytes(tmp_path):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header, pixels = struct.pack(">IIBBBBB", 2, 1, 16, 2, 0, 0, 0), struct.pack(">B6H", 0, 1, 2, 3, 300, 400, 4000)
    chunks = map(chunk, [b"IHDR" + header, b"IDAT" + zlib.compress(pixels), b"IEND"])
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    assert read(tmp_path, Reading()).tensor.tolist() == [[[[1, 300]], [[2, 400]], [[3, 4000]]]]


def test_depths_are_mixed_only_on_one_scale(tmp_path, caplog):
    save(tmp_path / "a.png", 200, (1, 1))
    for deep, expected in ((51_400, 200), (200, 200)):
        Image.fromarray(np.array([[deep]], np.uint16)).save(tmp_path / "b.png")
        assert read(tmp_path, Reading()).tensor.ravel().tolist() == [200, expected]
    Image.fromarray(np.array([[3200]], np.uint16)).save(tmp_path / "b.png")
    for reading in (Reading(), Reading(bright=4000)):
        with pytest.raises(InputError, match=r"a\.png has 8 bits a pixel"):
            read(tmp_path, reading)
    for reading in (Reading(pixel_max=255), Reading(released=True)):
        assert read(tmp_path, reading).tensor.ravel().tolist() == [200, 12]
    assert "nearly black" in caplog.text


@pytest.mark.parametrize("mask", [0, 65535])
def test_a_masked_area_does_not_make_a_small_range_look_wide(tmp_path, mask):
    pixels = [[mask, mask, *range(30_000, 30_008)]]
    Image.fromarray(np.array(pixels, np.uint16)).save(tmp_path / "a.png")
    assert read(tmp_path, Reading()).tensor.tolist() == [[pixels]]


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
