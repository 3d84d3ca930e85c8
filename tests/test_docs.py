"""The manual, the notebook and the docstrings' examples."""

import doctest
import importlib
import re
import shlex

import nbclient
import nbformat
import pytest

from emergent_icl import config
from tests import helpers

PAGES = [helpers.ROOT / "README.md", *sorted((helpers.ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (helpers.ROOT / page).read_text(), re.DOTALL)


def test_the_page_on_extending_works_from_a_users_file(tmp_path):
    (tmp_path / "study.py").write_text("\n".join(blocks("docs/extending.md", "python")))
    (commands,) = blocks("docs/extending.md", "sh")
    trained, evaluated, listed = (
        helpers.finish(helpers.spawn(*shlex.split(line)[1:], cwd=tmp_path))[0]
        for line in commands.replace("steps=500", "steps=3").splitlines()
    )
    assert "recent" in trained and evaluated == trained
    assert listed.count("burst_pattern") == 6


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(helpers.ROOT / "notebooks/tour.ipynb", 4)
    (parameters,) = (cell for cell in notebook.cells if cell.metadata.get("tags"))
    parameters.source += f"\nCHANGES = {helpers.TINY!r}"
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 4
    assert "highest induction" in outputs[-1]["data"]["text/plain"]


def test_every_setting_is_documented():
    text = (helpers.ROOT / "docs/settings.md").read_text()
    assert [key for key in config.flatten(config.defaults()) if f"`{key}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        t.partition("#") for t in re.findall(r"\]\((.*?)\)", page.read_text())
    ):
        path = page.parent / target if target else page
        assert "://" in target or path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "module", ["data.classes", "models.transformer", "analysis.frequencies", "launch.slices"]
)
def test_docstring_examples(module):
    results = doctest.testmod(importlib.import_module(f"emergent_icl.{module}"))
    assert results.attempted and not results.failed
