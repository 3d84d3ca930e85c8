import io
import os
import shutil
import zipfile
import zlib

import numpy as np
import psutil
import pytest
from PIL import Image, ImageOps

from emergent_icl.data import bank
from emergent_icl.data.readers import pictures
from emergent_icl.errors import UserError
from emergent_icl.storage import cache, memory
from tests.data.inputs import assert_same, drawing, put, read


@pytest.fixture
def clean(tmp_path):
    for seed, name in enumerate("aaabbcccc"):
        put(tmp_path / "clean" / name / f"{seed}.png", Image.fromarray(drawing(seed)))
    return tmp_path / "clean"


def test_the_same_pictures_give_the_same_bank_however_they_are_saved(clean, tmp_path):
    root, image = tmp_path / "messy", lambda seed: Image.fromarray(drawing(seed))
    ink_only = np.dstack([np.zeros((16, 24, 3), np.uint8), 255 - drawing(1)])
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    put(root / "ζ 深/X.PNG", image(0).convert("RGB"))
    put(root / "ζ 深/clear.png", Image.fromarray(ink_only))
    put(root / "ζ 深/sideways.png", image(2).rotate(90, expand=True), exif=exif)
    put(root / "b b/1.BMP", image(3).convert("1"))
    put(root / "b b/2.gif", image(4).convert("P"))
    put(root / "0/deep.tif", Image.fromarray(drawing(5).astype(np.uint16) * 257))
    put(root / "0/a.webp", image(6), lossless=True)
    put(root / "0/no_suffix", image(7), format="png")
    put(root / "0/print.tiff", image(8).convert("CMYK"))
    for name in (".DS_Store", "0/._a.webp", "__MACOSX/0/a.png", "0/Thumbs.db", "notes.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"clutter")
    expected = read("folder", clean)
    assert sorted(expected.sizes) == [2, 3, 4] and expected.items.shape == (9, 8, 8, 1)
    assert_same(read("folder", root), expected)
    assert_same(read("folder", shutil.make_archive(str(root), "zip", root)), expected)


def test_colour_and_other_sizes_join_grey_pictures(clean):
    put(clean / "d/red.jpg", Image.new("RGB", (100, 31), (255, 0, 0)))
    found = read("folder", clean)
    red = found.items[found.starts[list(found.sizes).index(1)]]
    assert found.items.shape == (10, 8, 8, 3)
    np.testing.assert_allclose(red.mean((0, 1)), [255, 0, 0], atol=2)


@pytest.mark.parametrize("name", ["cut.png", "empty.JPG", "photo.heic"])
def test_an_unreadable_image_is_named(clean, name):
    (clean / "a" / name).write_bytes((clean / "a/0.png").read_bytes()[:60] * (name == "cut.png"))
    with pytest.raises(UserError, match=f"a/{name} is not a readable image"):
        read("folder", clean)


def test_a_copied_class_is_refused(clean):
    shutil.copytree(clean / "a", clean / "a copy")
    with pytest.raises(UserError, match="hold the same pictures"):
        read("folder", clean)


def test_the_cache_follows_content_and_is_rebuilt_when_damaged(clean, tmp_path, monkeypatch):
    monkeypatch.setenv("EMERGENT_ICL_CACHE", str(tmp_path / "cache"))
    before = read("folder", clean)
    (entry,) = (cache.directory() / "banks").iterdir()
    whole = entry.read_bytes()
    for damaged in (whole[:100], whole[:900] + bytes(50) + whole[950:], b""):
        entry.write_bytes(damaged)
        assert_same(read("folder", clean), before)
        assert zipfile.ZipFile(entry).testzip() is None
    put(clean / "a/0.png", Image.fromarray(drawing(99)))
    assert (read("folder", clean).items != before.items).any()


def test_data_too_large_for_memory_is_refused_with_its_size(clean):
    with pytest.raises(UserError, match=r"needs 18,000.0 GB.*Lower data.image_size=1000000"):
        read("folder", clean, image_size=1_000_000)


def test_more_glyphs_leave_the_first_as_they_were():
    few, more = (read("glyphs", num_classes=n, holdout_classes=2, exemplars=n) for n in (3, 6))
    np.testing.assert_array_equal(few.items.reshape(5, 3, -1), more.items.reshape(8, 6, -1)[:5, :3])
    assert len({item.tobytes() for item in more.items}) == 48


def test_a_partial_omniglot_does_not_stand_in_for_the_whole(clean, tmp_path):
    shutil.move(clean / "a", tmp_path / "images_background/alphabet/a")
    shutil.move(clean / "b", tmp_path / "images_evaluation/alphabet/b")
    with pytest.raises(UserError, match="1,623 characters"):
        read("omniglot", tmp_path)


def test_omniglot_is_the_same_from_tfds_and_from_the_zips(
    omniglot_zips, omniglot_tfds, monkeypatch
):
    monkeypatch.setenv("TFDS_DATA_DIR", omniglot_tfds)
    zipped = read("omniglot", omniglot_zips, image_size=105)
    assert zipped.items.shape == (32_460, 105, 105, 1)
    assert np.count_nonzero(zipped.items == 0) == 28_814_268
    reduced = read("omniglot", image_size=15)
    means = zipped.items.reshape(-1, 15, 7, 15, 7, 1).mean((2, 4), dtype=np.float32)
    assert np.abs(reduced.items - means).max() <= 1


def test_a_source_must_give_items_that_a_model_can_read():
    with pytest.raises(UserError, match="square uint8 images"):
        bank.Bank.of(np.zeros((3, 2, 4, 4)))


def test_a_zip_inside_a_folder_is_opened(clean):
    expected, buffer = read("folder", clean), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in list((clean / "c").iterdir()):
            archive.write(path, path.name)
    shutil.rmtree(clean / "c")
    (clean / "c.ZIP").write_bytes(buffer.getvalue())
    assert_same(read("folder", clean), expected)


def test_side_files_never_stop_a_load(clean):
    expected = read("folder", clean)
    side = {
        "a/0.json": b"{}",
        "a/0.xml": b"<annotation/>",
        "logo.svg": b"<svg/>",
        "a/README": b"BMW owners drew these, some years ago, and they are free to use.",
        "a/LICENSE": b"P1 is the first clause.",
        "features.hdf": b"\x89HDF\r\n\x1a\n" + bytes(100),
    }
    for name, content in side.items():
        (clean / name).write_bytes(content)
    np.save(clean / "a/boxes.npy", np.zeros(4))
    (clean / "a/latest").symlink_to("nowhere")
    (clean / "a/up").symlink_to("..")
    os.mkfifo(clean / "a/pipe")
    assert_same(read("folder", clean), expected)


def test_a_broken_zip_is_named(clean, tmp_path):
    whole = shutil.make_archive(str(tmp_path / "d"), "zip", clean / "c")
    with open(whole, "rb") as file:
        (clean / "d.zip").write_bytes(file.read()[:200])
    with pytest.raises(UserError, match="clean/d.zip is not a readable zip"):
        read("folder", clean)


def segment(marker, payload):
    return bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2) + payload


def chunk(kind, payload, damage=0):
    check = zlib.crc32(kind + payload) ^ damage
    return len(payload).to_bytes(4) + kind + payload + check.to_bytes(4)


def saved(form, metadata=b""):
    buffer = io.BytesIO()
    Image.fromarray(drawing(0)).save(buffer, form)
    whole, at = buffer.getvalue(), {"JPEG": 2, "PNG": 33}[form]
    return whole[:at] + metadata + whole[at:]


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize(
    ("form", "metadata"),
    [
        ("JPEG", segment(0xE1, b"Exif\0\0garbage, and more of it")),
        ("JPEG", segment(0xE1, b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01")),
        ("PNG", chunk(b"eXIf", b"garbage, and more of it")),
    ],
    ids=range(3),
)
def test_damaged_exif_data_changes_nothing(form, metadata):
    found = pictures.decode(saved(form, metadata), "x")
    assert found.tobytes() == Image.open(io.BytesIO(saved(form))).tobytes()


@pytest.mark.parametrize(
    ("form", "metadata"),
    [
        ("JPEG", segment(0xE2, b"ICC_PROFILE\0")),
        ("JPEG", segment(0xE0, b"JFIF\0")),
        ("PNG", chunk(b"iCCP", b"name\0\x07garbage")),
        ("PNG", chunk(b"tEXt", b"Comment\0edited", damage=1)),
        ("PNG", chunk(b"zTXt", b"XMP\0\0" + zlib.compress(bytes(2**21)))),
    ],
    ids=range(5),
)
def test_a_file_that_pillow_refuses_is_named(form, metadata):
    with pytest.raises(UserError, match="owl/1 is not a readable image"):
        pictures.decode(saved(form, metadata), "owl/1")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_once(orientation):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(drawing(0)).save(buffer, "PNG", exif=exif)
    found = pictures.normalize(pictures.decode(buffer.getvalue(), "x"))
    given = Image.open(buffer)
    np.testing.assert_array_equal(found, ImageOps.exif_transpose(given))
    np.testing.assert_array_equal(pictures.normalize(given), found)
    np.testing.assert_array_equal(given, drawing(0))


def shaded(root, convert=lambda pixels: pixels):
    """Three classes of three pictures, of which the last is dark."""
    pixels = np.random.default_rng(0).integers(256, size=(9, 8, 8), dtype=np.uint8)
    pixels[0, 0, :2], pixels[8] = (0, 255), pixels[8] // 128
    for index, picture in enumerate(pixels):
        put(root / f"{index % 3}/{index}.tif", Image.fromarray(convert(picture)))
    return root


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *(("uint16", 0, white) for white in (255, 1023, 4095, 65535)),
        *(("int32", 0, white) for white in (255, 65535, 10**6)),
        *(("float32", *ends) for ends in ((0, 1), (0, 255), (-1, 1), (0, 16), (0, 0.01))),
    ],
)
def test_the_range_of_pixels_comes_from_all_their_values(tmp_path, dtype, black, white):
    def convert(pixels):
        values = black + pixels / 255 * (white - black)
        return (values if dtype == "float32" else np.rint(values)).astype(dtype)

    expected = read("folder", shaded(tmp_path / "bytes"))
    assert expected.items.max((1, 2, 3)).min() == 1
    assert_same(read("folder", shaded(tmp_path / "deep", convert)), expected)


def test_masks_of_zeros_and_ones_are_black_and_white(tmp_path):
    masks = read("folder", shaded(tmp_path / "masks", lambda pixels: pixels % 2))
    assert_same(masks, read("folder", shaded(tmp_path / "bytes", lambda pixels: pixels % 2 * 255)))


def test_one_dark_deep_picture_among_bytes_stays_dark(tmp_path):
    def widen_the_dark(pixels):
        return pixels.astype(np.uint16) * 257 if pixels.max() == 1 else pixels

    mixed = read("folder", shaded(tmp_path / "mixed", widen_the_dark))
    assert_same(mixed, read("folder", shaded(tmp_path / "bytes")))


def test_a_picture_whose_range_would_blank_the_rest_is_named(tmp_path):
    shaded(tmp_path, lambda pixels: (pixels / 255).astype(np.float32))
    put(tmp_path / "0/bright.tif", Image.fromarray(drawing(0).astype(np.float32)))
    with pytest.raises(UserError, match=r"to 255 in .*bright.tif.* 9 of 10 pictures are blank"):
        read("folder", tmp_path)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="no limit on address space")
def test_a_limit_on_address_space_counts_as_memory(monkeypatch):
    limit = psutil.Process().memory_info().vms + 10**8
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (limit, limit))
    memory.require_memory([10**6], 1, "")
    with pytest.raises(UserError, match="needs 0.2 GB of memory and 0.1 GB is free"):
        memory.require_memory([10**8], 1, "")
