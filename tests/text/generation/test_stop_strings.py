"""Stop strings with a real tokenizer, in which a string need not be whole tokens."""

import re

import pytest

from tests.support import tiny
from tests.support.running import build
from trainer.launch.hub import snapshot
from trainer.pretrained import PretrainedSource
from trainer.text.data.rendering import Renderer
from trainer.text.generation.generator import StopStrings
from trainer.text.types import Completion


@pytest.fixture(scope="module")
def codec():
    return Renderer(
        PretrainedSource(str(snapshot("HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.txt"])))
    )


@pytest.mark.parametrize(
    ("strings", "written", "kept", "text"),
    [
        (["</ans"], "It is 4</answer> and more", "It is 4</answer", "It is 4"),
        (["more", "is"], "It is 4 and more", "It is", "It "),
        (["🙂"], "Fine 🙂🙂 then", "Fine 🙂", "Fine "),
        (["<|im_start|>"], "Done.<|im_start|>user", "Done.<|im_start|>", "Done."),
    ],
)
def test_the_ids_end_with_the_string_and_the_text_before_it(codec, strings, written, kept, text):
    stop, ids = StopStrings(strings, codec), codec.tokenizer.encode(written)
    cut = stop.cut(Completion(ids, [0.0] * len(ids), False))
    assert (codec.tokenizer.decode(cut.ids), stop.before(codec.decode(cut.ids)), cut.stopped) == (
        kept,
        text,
        True,
    )
    assert (
        next(n for n in range(1, len(ids) + 1) if stop.has_ended(ids[:n], 1))
        == len(cut.ids)
        == len(cut.log_probs)
    )


def test_training_and_evaluation_both_stop_and_the_completion_counts_as_finished(project):
    method = build("rloo.yaml", "sampling={stop: [a, b, c, d, e, f, g, h, i, j], max_new_tokens: 40}")
    for report in (method.step(1), method.evaluate("val")):
        assert report.metrics["truncated"] == 0
        for sample in report.samples:
            ids = sample["completion_ids"]
            written = "".join(f" {tiny.WORDS[token]}" for token in ids if token > tiny.END_OF_TURN)
            assert sample["completion"] == re.split("[a-j]", written)[0]
            assert all(token < 6 for token in ids[:-1])
