"""Writes the tables of docs/settings.md from the declarations: python -m tests.settings_page."""

import re

import emergent_icl
from emergent_icl import settings
from tests import helpers

PAGE = helpers.ROOT / "docs/settings.md"
RECIPES = ("paper", "small", "quick")
CHANGES = {"never": "", "in stages": "Stage", "on resuming": "Resume"}


def table(section):
    configs = {name: settings.flatten(emergent_icl.get_config(name)) for name in RECIPES}
    lines = ["| Key | Value | Changes | Meaning |", "|---|---|---|---|"]
    for key, setting in sorted(settings.SETTINGS.items()):
        if setting.built_in and key.rpartition(".")[0] == section:
            values = [text(setting.default)]
            values += [
                f"{n}: {text(c[key])}" for n, c in configs.items() if c[key] != setting.default
            ]
            cells = (
                f"`{key}`",
                "; ".join(values),
                CHANGES[setting.may_change],
                setting.description,
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def text(value):
    if isinstance(value, tuple):
        return f"({', '.join(map(text, value))})"
    return (
        f"{value:,}" if type(value) is int else f"{value:g}" if type(value) is float else str(value)
    )


def current():
    """Returns the page, with the table under each `<!-- SECTION settings -->` written afresh."""
    marked = re.compile(r"(<!-- (\w*) ?settings -->\n)(\|.*\n)*")
    return marked.sub(lambda found: f"{found[1]}{table(found[2])}\n", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current())
