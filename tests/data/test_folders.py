"""Which folders are classes, and which pictures are exemplars."""

import shutil

import pytest
from PIL import Image

from emergent_icl.data import glyphs
from emergent_icl.data.readers import folder_classes
from emergent_icl.errors import UserError
from tests.data.inputs import assert_same, put, read


def count(tree, label=""):
    return len(
        set(folder_classes.classes([f"root/{path}" for path in tree.split()], label).values())
    )


@pytest.mark.parametrize(
    "tree",
    [
        *("owl hen", "A a c++ c#", "w/barn_owl w/snowy_owl w/hen", "a_1 a_2 b_1 b_2"),
        *("train truck ship", "test_tube beaker", "01_owl 02_owl", "character01 character02"),
        *("red_car red_bus blue_car blue_bus", "all images unsorted", "con contest", "- + train"),
        *("toy_train steam_train", "train_1 train_2", "ab Ab AB", "owl_test hen_test"),
    ],
)
def test_folders_side_by_side_are_classes(tree):
    assert count(tree) == count(tree, "path") == len(tree.split())


@pytest.mark.parametrize(
    ("tree", "named"),
    [
        ("birds/owl birds/hen fish/cod", "fish/cod"),
        ("owl/images hen/images", "owl/images"),
        ("done/owl done/hen inbox", "inbox"),
        ("owl hen owl/small", "owl/small"),
        ("owl hen small/owl small/hen", "small/"),
        ("train test", "train"),
        ("Training.zip val", "val"),
        ("owl hen OwlTest", "OwlTest"),
        ("train-owl dev-owl hen", "dev-owl"),
        ("7train 7test 8train", "7test"),
        ("owl owl(valid) hen", "owl"),
    ],
)
def test_any_other_tree_is_refused_until_the_user_decides(tree, named):
    with pytest.raises(UserError, match=f"root/{named}.*data.label=path"):
        count(tree)
    assert count(tree, "path") == len(tree.split())


@pytest.mark.parametrize(
    "tree",
    [
        "lernen/owl lernen/hen pruefen/owl pruefen/hen",
        "a/0 a/1 b/0 b/1",
        "a/owl a/hen b/owl",
        "a.zip/a/Snowy_Owl a.zip/a/hen b.zip/b/snowy-owl b.zip/b/HEN",
        "a/owl.zip a/hen.zip b/owl b/hen",
    ],
)
def test_splits_are_merged_by_name_on_request(tree):
    with pytest.raises(UserError, match="data.label=name"):
        count(tree)
    assert count(tree, "name") == 2


@pytest.mark.parametrize(
    ("tree", "pattern"),
    [
        ("a/owl/images a/hen/images b/owl/images b/hen/images", "([a-z]+)/images"),
        ("owl_train owl_test hen_train hen_test", "([a-z]+)_(?:train|test)$"),
        ("owl_train owl hen_train hen", "/([a-z]+)"),
        ("a/owl_train a/hen_train b/owl_test b/hen_test", "([a-z]+)_"),
        ("a/Greek/character01 a/Latin/character01 b/Greek/character01", "([^/]+)/([^/]+)$"),
    ],
)
def test_a_subject_under_several_names_needs_a_pattern(tree, pattern):
    for label in ("", "name"):
        with pytest.raises(UserError, match="regular expression that captures the class"):
            count(tree, label)
    assert count(tree, pattern) == 2


@pytest.mark.parametrize(
    ("label", "message"),
    [("(owl", "no regular expression"), ("(owl)", "nothing in root/hen"), ("o", "nothing in")],
)
def test_a_pattern_must_capture_the_class_of_every_folder(label, message):
    with pytest.raises(UserError, match=message):
        count("owl hen", label)


def test_top_folders_can_be_the_classes():
    assert count("birds/owl/train birds/owl/test birds/hen/train birds/hen", "top") == 2


@pytest.fixture
def birds(tmp_path):
    for number, bird in enumerate(("owl", "hen", "jay")):
        for index, image in enumerate(glyphs.draw(0, number, 6)):
            put(tmp_path / f"birds[1]/{bird}/{index}.png", image)
    return tmp_path / "birds[1]"


def test_merged_splits_give_the_bank_of_one(birds):
    expected = read("folder", birds)
    for path in list(birds.glob("*/*")):
        target = birds / ("learn" if path.stem < "4" else "check") / path.parent.name
        target.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    assert_same(read("folder", birds, label="name"), expected)
    assert len(read("folder", birds, label="path").sizes) == 6


def test_copies_and_thumbnails_are_no_exemplars(birds, capsys):
    expected = read("folder", birds)
    for path in list(birds.glob("*/*")):
        image = Image.open(path)
        put(path.with_name(f"{path.stem} copy.bmp"), image)
        put(path.with_suffix(".jpg"), image, quality=60)
        put(path.with_name(f"s{path.name}"), image.resize((40, 40), int(path.stem)))
        put(path.with_name(f"t{path.stem}.jpg"), image.resize((32, 32)))
        put(path.with_name(f"{path.stem}_thumb.png"), image.crop((20, 20, 80, 80)))
    for _ in ("decoded", "cached"):
        assert_same(read("folder", birds), expected)
        assert "Left out 72 item(s)" in capsys.readouterr().err


def test_similar_pictures_saved_in_different_ways_are_all_kept(tmp_path):
    base = glyphs.draw(0, 0, 1)[0]
    for index in range(8):
        image = base.copy()
        image.paste(0, (12 * index, 0, 12 * index + 6, 6))  # Under 1% of the picture.
        put(tmp_path / f"{index % 2}/{index}.jpg", image.resize((105 - index,) * 2))
    assert read("folder", tmp_path).sizes.tolist() == [4, 4]


@pytest.mark.parametrize("side", [105, 48])
def test_a_class_and_its_partial_copy_are_both_named(birds, side):
    for index in range(1, 6):
        image = Image.open(birds / f"owl/{index}.png")
        put(birds / f"old/{index}.png", image.resize((side, side)))
    with pytest.raises(UserError, match=r"Classes \S+/(old|owl) and \S+/(old|owl) hold the same"):
        read("folder", birds)


def test_a_picture_in_two_classes_leaves_both(birds):
    shutil.copy(birds / "owl/0.png", birds / "hen/stray.png")
    found = read("folder", birds)
    for name in ("owl/0.png", "hen/stray.png"):
        (birds / name).unlink()
    assert_same(found, read("folder", birds))
