"""The order in which Chan et al. 2022 put Omniglot's characters, which decides their split."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np

from emergent_icl.errors import UserError

_SEED = 1337
_DRAWINGS = 20

# In the order of TFDS's labels. The first 30 make its `train` split, and the others `test`.
_ALPHABETS = """
Arcadian Armenian Asomtavruli_(Georgian) Balinese Bengali Blackfoot_(Canadian_Aboriginal_Syllabics)
Braille Cyrillic Early_Aramaic Syriac_(Estrangelo) Anglo-Saxon_Futhorc Futurama Grantha Greek
Gujarati Hebrew Japanese_(hiragana) Inuktitut_(Canadian_Aboriginal_Syllabics) Malay_(Jawi_-_Arabic)
Japanese_(katakana) Korean Latin Alphabet_of_the_Magi Mkhedruli_(Georgian) Burmese_(Myanmar) N_Ko
Ojibwe_(Canadian_Aboriginal_Syllabics) Sanskrit Tagalog Tifinagh Angelic Atemayar_Qelisayer
Atlantean Aurek-Besh Avesta Ge_ez Glagolitic Gurmukhi Kannada Keble Malayalam Manipuri Mongolian
Old_Church_Slavonic_(Cyrillic) Oriya Syriac_(Serto) Sylheti Tengwar Tibetan ULOG
""".split()  # noqa: SIM905


def order(names: Sequence[str], augmented: bool) -> np.ndarray:
    """Orders Omniglot's characters as the authors did.

    Args:
      names: The name of each character of the bank.
      augmented: The setting `data.augment`, under which the authors numbered characters otherwise.

    Returns:
      Indices into `names`, from the rarest training character to the last that is held out.
    """
    characters = [_character(name) for name in names]
    numbered = sorted(range(len(names)), key=characters.__getitem__)  # In order of TFDS's label.
    if augmented:  # In the order in which TFDS first yields a drawing of each.
        positions = {
            index: _first_position(*characters[index], label)
            for label, index in enumerate(numbered)
        }
        numbered.sort(key=positions.__getitem__)
    shuffle = np.random.default_rng(_SEED).choice(len(names), len(names), replace=False)
    return np.array(numbered)[shuffle]


def _character(name: str) -> tuple[int, int]:
    """Returns the numbers of an alphabet and of a character in it, from TFDS's name or a folder's.

    >>> _character("Armenian_14 (40)"), _character("images_background/Armenian/character15")
    ((1, 14), (1, 14))
    """
    if found := re.search(r"([^/]+)/character(\d+)$", name):
        number = int(found[2]) - 1
    elif found := re.fullmatch(r"(.+)_(\d+) \(\d+\)", name):
        number = int(found[2])
    if not found or found[1] not in _ALPHABETS:
        raise UserError(f"data.protocol=authors needs Omniglot's own folder names, not {name}.")
    return _ALPHABETS.index(found[1]), number


def _first_position(alphabet: int, number: int, label: int) -> tuple[bool, str]:
    """Returns a key that sorts characters by where their first drawing comes in TFDS.

    TFDS yields `train` before `test`, and each split's drawings in order of a hash of their names.
    """
    split = "train" if alphabet < 30 else "test"
    stem = f"{split}{_ALPHABETS[alphabet]}_{number}_{label + 1:04d}"
    keys = [f"{stem}_{drawing + 1:02d}.png" for drawing in range(_DRAWINGS)]
    return split == "test", min(hashlib.md5(key.encode()).hexdigest() for key in keys)
