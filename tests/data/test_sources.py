import io
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

import emergent_icl
from emergent_icl import cache
from emergent_icl.data import bank, pipeline, sources
from emergent_icl.errors import UserError


def read(source, path="", **data):
    data = {"source": source, "path": str(path), "image_size": 8} | data
    config = emergent_icl.get_config("paper", {f"data.{key}": value for key, value in data.items()})
    return sources.SOURCES[source](config.data)


def assert_same(first, second):
    np.testing.assert_array_equal(first.items, second.items)
    np.testing.assert_array_equal(first.sizes, second.sizes)


def drawing(seed):
    return np.where(np.random.default_rng(seed).random((16, 24)) < 0.3, 0, 255).astype(np.uint8)


def put(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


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
    put(root / "ζ/深/X.PNG", image(0).convert("RGB"))
    put(root / "ζ/深/clear.png", Image.fromarray(ink_only))
    put(root / "ζ/深/sideways.png", image(2).rotate(90, expand=True), exif=exif)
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


def test_one_class_in_two_splits_is_refused_but_namesakes_are_not(clean):
    shutil.move(clean / "a", clean / "Train/owl")
    shutil.move(clean / "b", clean / "greek/owl")
    assert len(read("folder", clean).sizes) == 3
    shutil.move(clean / "greek", clean / "val")
    with pytest.raises(UserError, match="one class in two splits"):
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


def test_arrays_of_images_and_of_vectors(tmp_path):
    images = np.stack([drawing(seed) for seed in range(6)]).reshape(3, 2, 16, 24)
    np.save(tmp_path / "bytes.npy", images)
    np.savez_compressed(tmp_path / "floats.npz", anything=images[..., None].repeat(3, -1) / 255)
    assert_same(read("array", tmp_path / "floats.npz"), read("array", tmp_path / "bytes.npy"))
    vectors = np.random.default_rng(0).normal(size=(3, 2, 7))
    np.save(tmp_path / "vectors.npy", vectors)
    found = read("array", tmp_path / "vectors.npy")
    np.testing.assert_allclose(found.items, vectors.reshape(6, 7), rtol=1e-6)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[[{}]]], object), "Pickled objects are never loaded"),
        (np.zeros((3, 4)), r"\[classes, exemplars, features\]"),
        (np.full((1, 2, 4), np.nan), "NaN"),
        (np.full((1, 2, 6, 6), -1.0), r"floats in \[0, 1\]"),
        (np.zeros((1, 28, 28), np.uint8), "flat list of images"),
        (np.zeros((1, 32, 32, 3)), "flat list of images"),
        (np.zeros((2, 3, 4)), "repeats a class"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, array, message):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(UserError, match=message):
        read("array", tmp_path / "bad.npy")


def test_more_glyphs_leave_the_first_as_they_were():
    few, more = (read("glyphs", num_classes=n, holdout_classes=2, exemplars=n) for n in (3, 6))
    np.testing.assert_array_equal(few.items.reshape(5, 3, -1), more.items.reshape(8, 6, -1)[:5, :3])
    assert len({item.tobytes() for item in more.items}) == 48


def test_any_labelled_tfds_data_set_equals_its_folder(tmp_path):
    pipeline.tensorflow()
    import tensorflow_datasets as tfds

    pixels = np.random.default_rng(0).integers(256, size=(7, 12, 12, 3), dtype=np.uint8)

    class ColourTiles(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(num_classes=3),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, {"image": image, "label": i % 3}) for i, image in enumerate(pixels))

    for index, image in enumerate(pixels):
        put(tmp_path / f"folder/{index % 3}/{index}.png", Image.fromarray(image))
    found = read("tfds", tmp_path / "tfds", name="colour_tiles")
    assert found.items.shape == (7, 8, 8, 3)
    assert_same(found, read("folder", tmp_path / "folder"))
    with pytest.raises(UserError, match="data.split='test': choose from train"):
        read("tfds", tmp_path / "tfds", name="colour_tiles", split="test")


def test_a_failed_download_says_what_would_work(tmp_path, monkeypatch):
    pipeline.tensorflow()
    import tensorflow_datasets as tfds

    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.DatasetBuilder, "download_and_prepare", offline)
    with pytest.raises(UserError, match=r"could not be downloaded.*TFDS_DATA_DIR.*data\.path"):
        read("omniglot")


def test_a_download_gives_up_after_a_few_tries(tmp_path, monkeypatch):
    pipeline.tensorflow()
    import tensorflow_datasets as tfds
    import urllib3

    tries = []

    def refuse(*_):
        tries.append(1)
        raise urllib3.exceptions.ConnectTimeoutError

    class FarTiles(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        _generate_examples = None

        def _info(self):
            return tfds.core.DatasetInfo(builder=self)

        def _split_generators(self, manager):
            manager.download("http://127.0.0.1:1/tiles.zip")

    monkeypatch.setattr(urllib3.connection.HTTPConnection, "connect", refuse)
    with pytest.raises(UserError, match="could not be downloaded"):
        read("tfds", tmp_path, name="far_tiles")
    assert len(tries) == 4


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
