"""Makes the site show a docstring's examples as code, which Markdown would take for prose."""

import re

import griffe

# What is indented under the heading "Example:".
_SECTION = re.compile(r"(?<=^Example:\n)( +).*(?:\n+ .*)*", re.MULTILINE)
# A doctest without that heading, up to the next empty line.
_DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            text = re.sub(r" +# doctest: .*", "", obj.docstring.value)
            text = _SECTION.sub(r"\1```python\n\g<0>\n\1```", text)
            obj.docstring.value = _DOCTEST.sub(r"```python\n\g<0>\n```", text)
