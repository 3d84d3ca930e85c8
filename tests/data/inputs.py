"""Writes and reads small data sets."""

import numpy as np

import emergent_icl
from emergent_icl.data import sources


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
