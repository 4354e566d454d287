"""The architecture page says what the source does."""

import ast
import re
import textwrap

from trainer.assets import ROOT

PAGE = (ROOT / "docs/internals/architecture.md").read_text()


def test_its_listing_is_the_step_of_rloo():
    source = ast.parse((ROOT / "trainer/methods/rloo/method.py").read_text())
    (step,) = (each for each in ast.walk(source) if getattr(each, "name", None) == "step")
    listing = re.search(r"This is `Rloo.step`.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
    (shown,) = ast.parse("def step():\n" + textwrap.indent(listing, "    ")).body
    assert list(map(ast.dump, shown.body)) == list(map(ast.dump, step.body))


def test_every_file_that_it_names_exists():
    named = re.findall(r"`([\w/]+\.py)`", PAGE)
    assert len(named) > 20
    assert [each for each in named if not any((ROOT / "trainer").rglob(each))] == []
