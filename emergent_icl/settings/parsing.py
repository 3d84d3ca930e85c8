"""Reads a setting's value as it is typed on a command line."""

import ast
from typing import Any

from emergent_icl.errors import UserError
from emergent_icl.settings.declarations import SETTINGS

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def value_of(key: str, text: str) -> Any:
    """Reads one value. In a tuple, brackets and the quotes around names are optional.

    >>> _literal("(4000, data.p_bursty, 0), (5000, 'data.grouped', true)")
    ((4000, 'data.p_bursty', 0), (5000, 'data.grouped', True))
    """
    kind = type(SETTINGS[key].default)
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        if kind is not tuple:
            return kind(text)
        value = _literal(text.strip() or "()")
        return value if isinstance(value, tuple) else (value,)
    except (KeyError, ValueError, SyntaxError):
        raise UserError(f"{key}={text} must be of type {kind.__name__}.") from None


def values_of(key: str, text: str) -> list[Any]:
    """Reads a list of values, parted by the commas that lie outside brackets and quotes."""
    try:
        listed: Any = ast.parse(f"[{text}]", mode="eval").body
        parts: list[Any] = [
            item.value
            if isinstance(item, ast.Constant) and isinstance(item.value, str)
            else ast.get_source_segment(f"[{text}]", item)
            for item in listed.elts
        ]
    except (SyntaxError, AttributeError):  # Paths and other bare text.
        parts = text.split(",")
    return [value_of(key, str(part).strip()) for part in parts]


def _literal(text: str) -> Any:
    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(value, node.elts))
        if isinstance(node, ast.Name | ast.Attribute):
            word = ast.unparse(node)
            return {"true": True, "false": False}.get(word, word)
        return ast.literal_eval(node)

    return value(ast.parse(text, mode="eval").body)
