"""Reads a setting's value as it is typed on a command line."""

import ast

from emergent_icl.errors import UserError
from emergent_icl.settings.declarations import SETTINGS, Value

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def value_of(key: str, text: str) -> Value:
    """Reads one value.

    Args:
      key: The setting, whose default gives the type.
      text: What was typed. In a tuple, the outer brackets and the quotes around names are optional.

    Returns:
      The value.

    >>> value_of("stages", "(4000, data.p_bursty, 0), (5000, 'data.grouped', true)")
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


def values_of(key: str, text: str) -> list[Value]:
    """Reads the values of a grid's axis.

    Args:
      key: The setting, whose default gives the type.
      text: Values separated by commas. A comma inside brackets or quotes does not separate.

    Returns:
      The values.

    >>> values_of("data.burst_pattern", "(3, 3), 2")
    [(3, 3), (2,)]
    """
    return [value_of(key, part.strip()) for part in _split(text)]


def _split(text: str) -> list[str]:
    source = f"[{text}]"
    try:
        parsed = ast.parse(source, mode="eval").body
    except SyntaxError:  # Paths and other text without quotes.
        return text.split(",")
    if not isinstance(parsed, ast.List):
        return text.split(",")
    parts = []
    for item in parsed.elts:
        if isinstance(item, ast.Constant) and isinstance(item.value, str):
            parts.append(item.value)
        else:
            parts.append(str(ast.get_source_segment(source, item)))
    return parts


def _literal(text: str) -> Value:
    """Reads a Python literal, in which a bare name stands for its text."""

    def value(node: ast.expr) -> Value:
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(value, node.elts))
        if isinstance(node, ast.Name | ast.Attribute):
            word = ast.unparse(node)
            return {"true": True, "false": False}.get(word, word)
        return ast.literal_eval(node)

    return value(ast.parse(text, mode="eval").body)
