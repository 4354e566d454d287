"""Follow a page of the manual: write the files that it shows, and list its commands."""

import re
import shlex
from pathlib import Path

from tests.support import tiny
from trainer.assets import ROOT


def write_files(page):
    for name, content in re.findall(
        r"`([\w.]+)`:\n\n```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL
    ):
        Path(name).write_text(content)


def commands_of(page):
    """The words of each command, without its comment or redirection."""
    blocks = re.findall(r"```(?:sh|bash)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    lines = (re.sub(r"\s[<>]\s.*", "", line) for block in blocks for line in re.split(r"\n|&&", block))
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def with_a_tiny_model(job):
    """Its tokenizer knows the word `What`, so that rewording a question changes the prompt."""
    folder = tiny.save(tiny.model("llama", max_position_embeddings=256), Path("tiny"))
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"a":', '"What":'))
    Path(job).write_text(re.sub(r"name: [\w.-]+/[\w.-]+", "name: tiny", Path(job).read_text()))
