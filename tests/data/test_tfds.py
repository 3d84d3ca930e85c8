import concurrent.futures
import errno
import hashlib
import http.server
import itertools
import socket
import threading

import numpy as np
import pytest
from etils import epath
from PIL import Image

from emergent_icl.data import pipeline
from emergent_icl.data.readers import tfds_downloads
from emergent_icl.errors import UserError
from emergent_icl.storage import files
from tests.data.inputs import assert_same, put, read

PIXELS = np.random.default_rng(0).integers(256, size=(7, 12, 12, 3), dtype=np.uint8)
NUMBERS = itertools.count()


@pytest.fixture
def tfds():
    pipeline.tensorflow()
    import tensorflow_datasets

    return tensorflow_datasets


@pytest.fixture
def expected(tmp_path):
    for index, image in enumerate(PIXELS):
        put(tmp_path / f"folder/{index % 3}/{index}.png", Image.fromarray(image))
    return read("folder", tmp_path / "folder")


def register(tfds, features=None, example=None, keys=None, fetch=lambda manager: None):
    """Defines a new data set of seven pictures in three classes."""
    features = features or {
        "image": tfds.features.Image(),
        "label": tfds.features.ClassLabel(num_classes=3),
    }
    example = example or (lambda i: {"image": PIXELS[i], "label": i % 3})

    class Tiles(tfds.core.GeneratorBasedBuilder):
        name = f"tiles{next(NUMBERS)}"
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            described = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=described, supervised_keys=keys)

        def _split_generators(self, manager):
            fetch(manager)
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, example(i)) for i in range(len(PIXELS)))

    return Tiles


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record", "parquet"])
def test_every_file_format_equals_its_folder(tfds, tmp_path, expected, file_format):
    tiles = register(tfds)
    tiles(data_dir=tmp_path / "made", file_format=file_format).download_and_prepare()
    root = (tmp_path / "made").rename(tmp_path / "data[1]*")
    assert_same(read("tfds", root, name=tiles.name), expected)
    assert len(read("tfds", root, name=tiles.name, split="train[1:3]+train[5:]").items) == 4
    with pytest.raises(UserError, match="data.split='test': choose from train"):
        read("tfds", root, name=tiles.name, split="test")


@pytest.mark.parametrize(
    "keys", [None, ({"a": "photo"}, {"b": "about"}), ("photo", "about", "mass"), ("photo", "mass")]
)
def test_supervised_keys_need_not_name_the_label(tfds, tmp_path, expected, keys):
    features = {
        "photo": tfds.features.Image(),
        "about": {"kind": tfds.features.ClassLabel(num_classes=3)},
        "mass": np.float32,
    }
    tiles = register(
        tfds, features, lambda i: {"photo": PIXELS[i], "about": {"kind": i % 3}, "mass": 1}, keys
    )
    assert_same(read("tfds", tmp_path / "new[1]", name=tiles.name), expected)


def test_the_user_chooses_among_labels_and_is_told(tfds, tmp_path, expected, capsys):
    labels = {key: tfds.features.ClassLabel(num_classes=3) for key in ("angle", "object")}
    tiles = register(
        tfds,
        {"image": tfds.features.Image(), "maker": tfds.features.Text(), **labels},
        lambda i: {"image": PIXELS[i], "angle": i % 2, "object": i % 3, "maker": "abc"[i % 3]},
        ("image", "angle"),
    )
    with pytest.raises(UserError, match="one of: angle, object, maker"):
        read("tfds", tmp_path, name=tiles.name)
    assert sorted(read("tfds", tmp_path, name=tiles.name, label="angle").sizes) == [3, 4]
    for label in ("object", "object", "maker"):
        assert_same(read("tfds", tmp_path, name=tiles.name, label=label), expected)
        assert f"are its feature {label}." in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [np.float32, np.uint16])
def test_deep_pictures_keep_their_values(tfds, tmp_path, dtype):
    grey = PIXELS[..., :1]
    image = tfds.features.Image(shape=(12, 12, 1), dtype=dtype)
    features = {"image": image, "label": tfds.features.ClassLabel(num_classes=3)}
    tiles = register(tfds, features, lambda i: {"image": grey[i].astype(dtype), "label": i % 3})
    found = read("tfds", tmp_path, name=tiles.name, image_size=12)
    assert sorted(map(bytes, found.items)) == sorted(map(bytes, grey))


def test_many_readers_at_once_prepare_it_once(tfds, tmp_path, expected, monkeypatch):
    fetches, waiting = [], threading.Semaphore(0)
    monkeypatch.setattr(tfds_downloads, "log", lambda text: "Waiting" in text and waiting.release())
    name = register(
        tfds, fetch=lambda _: fetches.append([waiting.acquire(timeout=60) for _ in range(2)])
    ).name
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: read("tfds", tmp_path / "t", name=name), range(3)):
            assert_same(found, expected)
    assert fetches == [[True, True]]


@pytest.mark.parametrize("bucket", [False, True])
def test_a_host_that_no_lock_reaches_may_finish_first(
    tfds, tmp_path, expected, monkeypatch, bucket
):
    def rival(_):
        if not rivals:
            rivals.append(tiles(data_dir=tmp_path / "t"))
            rivals[0].download_and_prepare()

    rivals, tiles = [], register(tfds, fetch=rival)
    monkeypatch.setattr(files, "as_path", epath.Path)
    monkeypatch.setattr(files, "is_remote", lambda _: bucket)
    assert_same(read("tfds", tmp_path / "t", name=tiles.name), expected)


def test_a_bucket_is_sent_what_was_prepared_on_disk(tfds, tmp_path, expected, monkeypatch):
    monkeypatch.setattr(files, "as_path", epath.Path)
    monkeypatch.setattr(files, "is_remote", lambda _: True)
    assert_same(read("tfds", tmp_path / "t", name=register(tfds).name), expected)


def test_a_silent_server_is_given_up(tfds, tmp_path, monkeypatch):
    monkeypatch.setattr(tfds_downloads, "ANSWER_SECONDS", 0.05)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/tiles.zip"
        tiles = register(tfds, fetch=lambda manager: manager.download(url))
        tiles.url_infos = {url: tfds.download.checksums.UrlInfo(tfds.core.utils.Size(3), "00", "t")}
        with pytest.raises(UserError, match="could not be downloaded.*timed out"):
            read("tfds", tmp_path, name=tiles.name)


def test_an_archive_at_hand_needs_no_server(tfds, tmp_path, expected, monkeypatch):
    monkeypatch.setattr(tfds_downloads, "ANSWER_SECONDS", 0.05)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    files.write(files.as_path(tmp_path / "t/downloads/manual/tiles.bin"), b"abc")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/tiles.bin"
        tiles = register(tfds, fetch=lambda manager: manager.download(url))
        size = tfds.core.utils.Size(3)
        checksum = hashlib.sha256(b"abc").hexdigest()
        tiles.url_infos = {url: tfds.download.checksums.UrlInfo(size, checksum, "tiles.bin")}
        assert_same(read("tfds", tmp_path / "t", name=tiles.name), expected)


def test_a_bad_checksum_is_named(tfds, tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nsomething else")

        do_HEAD = do_GET

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/tiles.zip"
        tiles = register(tfds, fetch=lambda manager: manager.download(url))
        tiles.url_infos = {url: tfds.download.checksums.UrlInfo(tfds.core.utils.Size(3), "00", "t")}
        with pytest.raises(UserError, match="has wrong checksum") as caught:
            read("tfds", tmp_path, name=tiles.name)
        server.shutdown()
    assert "network" not in str(caught.value)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            ConnectionError("no route"),
            r"no route\). Connect to the network.*TFDS_DATA_DIR.*data.path",
        ),
        (OSError(errno.ENOSPC, "No space left on device"), r"No space left on device\). Fix"),
    ],
)
def test_a_failed_download_names_its_cause(tfds, tmp_path, monkeypatch, error, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds_downloads, "_prepare", fail)
    with pytest.raises(UserError, match=message):
        read("omniglot")
