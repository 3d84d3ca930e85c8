"""Which files make a text, and how its words are put in lower case."""

import bz2
import gzip
import json
import lzma

import pytest

from emergent_icl.data import words
from emergent_icl.data.readers import texts
from emergent_icl.errors import UserError
from emergent_icl.storage import files

STORIES = ["The miller’s\nriver", 'She said "no"\u2028twice']
PROSE = "\n".join(STORIES)
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def save(root, tree):
    for name, content in tree.items():
        files.write(files.as_path(root / name), content)
    return files.as_path(root)


def json_lines(stories, **options):
    return "\n".join(json.dumps({"id": 7, "text": story}, **options) for story in stories)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", PROSE),
        ("A.MD", PROSE),
        ("wiki.train.tokens", PROSE),
        ("a.jsonl", json_lines(STORIES)),
        ("c4-00000.json", json_lines(STORIES, ensure_ascii=False)),
        ("a.jsonl-00001-of-00002", json_lines(STORIES)),
        ("a.ndjson", "\ufeff" + json_lines(STORIES).replace("\n", "\r\n\r\n") + "\r\n"),
    ],
)
def test_every_format_gives_the_same_text_alone_or_in_a_folder(
    tmp_path, name, content, compression
):
    folder = save(tmp_path, {name + compression: COMPRESSORS[compression](content.encode())})
    assert texts.read(folder) == PROSE
    assert texts.read(folder / (name + compression)) == PROSE


def test_subfolders_and_shards_are_read_in_order_of_name(tmp_path):
    tree = {
        "a.txt": "one",
        "b/deep/1.txt.gz": gzip.compress(b"two"),
        "b/z.jsonl": json_lines(["three", "four"]),
        "c.txt": "five",
    }
    clutter = dict.fromkeys([".git/notes.txt", "b/.DS_Store", "b/Thumbs.db", "__MACOSX/a.txt"], "x")
    folder = save(tmp_path, tree | clutter)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert texts.read(folder).split() == ["one", "two", "three", "four", "five"]


@pytest.mark.parametrize("name", ["b.csv", "deep/b.jsonl.zst", "b.tar.gz", "b.zip", "b.html"])
def test_another_format_is_refused_by_name(tmp_path, name):
    folder = save(tmp_path, {"a.txt": "one", name: "two"})
    for path in (folder, folder / name):
        with pytest.raises(UserError, match=f"{name}.*Plain text ends in .txt"):
            texts.read(path)


@pytest.mark.parametrize("name", ["LICENSE", "train.en", "source.py"])
def test_an_unknown_suffix_is_plain_text_only_if_the_file_itself_is_named(tmp_path, name):
    folder = save(tmp_path, {"a.txt": "one", name: "two"})
    assert texts.read(folder / name) == "two"
    with pytest.raises(UserError, match=f"Cannot tell how to read .*{name}"):
        texts.read(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "one"}\n\n{"text": "tw', "a.jsonl, line 3 is not complete JSON"),
        ("a.jsonl", '{"content": "one"}', 'line 1 has no string named "text".*content'),
        ("a.jsonl", '{"text": null}', 'no string named "text"'),
        ("a.json", '[{"text": "one"}]', "JSON Lines have one object on each line"),
        ("a.json", '{\n  "text": "one"\n}', "JSON Lines have one object on each line"),
        ("a.txt.gz", gzip.compress(b"one")[:-6], "a.txt.gz cannot be read"),
        ("a.txt.bz2", bz2.compress(b"one")[:-6], "a.txt.bz2 cannot be read"),
        ("a.txt.xz", "one", "a.txt.xz cannot be read"),
        (".hidden.txt", "one", "holds no file of text"),
    ],
    ids=range(9),
)
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        texts.read(save(tmp_path, {name: content}))


def test_half_an_emoji_in_json_leaves_valid_text(tmp_path):
    assert texts.read(save(tmp_path, {"a.jsonl": '{"text": "so \\ud83d"}'})) == "so ?"


def test_the_former_reading_gives_what_an_older_run_trained_on(tmp_path):
    tree = {"a.txt": " one\r\n", "b.TXT": "two", "c/d.txt": "x", "e.jsonl": "{}", "f.csv": "x"}
    folder = save(tmp_path, tree)
    assert texts.read_as_before(folder) == "one\ntwo"
    assert texts.read_as_before(folder / "e.jsonl") == "{}"
    assert list(words.split("İki", "words", former_reading=True)) == ["i\u0307ki"]


@pytest.mark.parametrize("unit", ["words", "bare_words"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("İki İKİ I\u0307ki iki", {"iki"}),
        ("Işık IŞIK ışık", {"ışık"}),
        ("Kırmızı KIRMIZI", {"kırmızı"}),
        ("KIR kır KİR kir", {"kır", "kir"}),
        ("In in in ın I Diyarbakır", {"in", "ın", "i", "diyarbakır"}),
        ("ΟΔΟΣ οδος J\u030ca \u01f0a", {"οδος", "\u01f0a"}),
    ],
)
def test_a_word_is_one_token_whatever_its_capitals(unit, text, expected):
    assert set(words.split(text, unit)) == expected
