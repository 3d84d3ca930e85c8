"""Cuts a text into words or characters, as `data.unit` chooses."""

import collections
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator

from emergent_icl import settings

_JOINERS = "\u200c\u200d"  # Part of the spelling in Persian and in Indian scripts.
_LINE_BREAK_HINTS = "\u00ad\u2060\ufeff"  # The soft hyphen and two other invisible marks.


def words(text: str) -> Iterator[str]:
    """Yields whatever stands between spaces. This suits text that is already tokenised.

    >>> list(words("the cat , 2 mats ."))
    ['the', 'cat', ',', '2', 'mats', '.']
    """
    return (match.group() for match in re.finditer(r"\S+", text))


def bare_words(text: str) -> Iterator[str]:
    """Yields runs of letters, without punctuation or digits.

    >>> list(bare_words("the cat’s hat, 2 'mats'."))
    ['the', "cat's", 'hat', 'mats']
    """
    letters = "".join(char for char in set(text) if unicodedata.category(char)[0] in "LM")
    run = f"[a{letters}]+"  # The `a` keeps the pattern valid for a text that has no letters.
    matches = re.finditer(f"{run}(?:['{_JOINERS}]+{run})*", text.replace("’", "'"))
    return (match.group() for match in matches)


UNITS: dict[str, Callable[[str], Iterable[str]]] = {
    "words": words,
    "bare_words": bare_words,
    "characters": iter,
}
settings.offer("data.unit", UNITS)


def split(
    text: str, unit: str, fold_case: bool = False, former_reading: bool = False
) -> Iterable[str]:
    """Cuts a text into tokens. Words are put in lower case, and characters are not.

    Args:
      text: Any text.
      unit: A name in `UNITS`.
      fold_case: The setting `data.fold_case`.
      former_reading: The setting `data.former_reading`.

    Returns:
      The text of each token.

    >>> list(split("İki ırmak. Irmak, IN, in.", "bare_words"))
    ['iki', 'ırmak', 'ırmak', 'in', 'in']
    """
    text = unicodedata.normalize("NFC", text)
    if unit == "characters":
        return text
    if fold_case:
        if unit == "bare_words":
            text = re.sub(f"[{_JOINERS}]", " ", text)
        lower_case = str.casefold
    else:
        text = re.sub(f"[{_LINE_BREAK_HINTS}]", "", text)
        lower_case = str.lower
    if former_reading:
        return UNITS[unit](lower_case(text))
    # Some accented letters, such as ǰ, are one character in lower case and two as a capital.
    return UNITS[unit](unicodedata.normalize("NFC", lower_case(_lower_turkish_capitals(text))))


def _lower_turkish_capitals(text: str) -> str:
    """Turns İ into i, and I into ı in each word that the text spells more often with ı than i.

    Python's own lower case gives İ a second dot, and always turns I into i.
    """
    text = text.replace("İ", "i")
    if "ı" not in text:
        return text
    every_word = (match.group() for match in re.finditer(r"\w+", text))
    spellings = collections.Counter(word.lower() for word in every_word if "I" not in word)

    def commoner_spelling(match: re.Match[str]) -> str:
        word = match.group()
        dotless = word.replace("I", "ı")
        return dotless if spellings[dotless.lower()] > spellings[word.lower()] else word

    return re.sub(r"\b\w*I\w*", commoner_spelling, text)
