"""In an exact run, the paged engine gives a request the same bits in any batch."""

import random
from dataclasses import replace

import pytest

from tests.support import tiny
from tests.support.running import build
from trainer.text.generation.generator import Request
from trainer.text.types import Prompt


def generate(generator, requests):
    generator.sync_weights()
    try:
        return generator.generate_all(requests)
    finally:
        generator.release()


@pytest.mark.parametrize(("kind", "dtype"), [("llama", "fp32"), ("gpt2", "fp32"), ("llama", "bf16")])
def test_alone_among_others_and_in_a_full_cache(project, kind, dtype):
    # Wide enough for matrix products to round by the shape of their batch.
    tiny.save(tiny.model(kind, hidden_size=256, initializer_range=0.05), project / "wide")
    settings = ["model.name=./wide", "sampling={max_new_tokens: 12, batch_size: 5}"]
    exact, usual = (
        build("rloo.yaml", *settings, f"train.exact={on}", dtype=dtype).loader for on in (True, False)
    )
    draw = random.Random(0)
    prompts = [[6] * 17 + draw.choices(range(6, 16), k=draw.randint(1, 30)) for _ in range(5)]
    requests = [Request(Prompt(prompts[n // 2]), n, exact.sampling, n) for n in range(10)]

    def each_alone(generator):
        return [generate(generator, [each])[0] for each in requests]

    expected = each_alone(exact.engine)
    assert generate(exact.engine, requests) == expected
    assert generate(exact.engine, requests[:0:-1]) == expected[:0:-1]
    exact.engine.config = replace(exact.engine.config, cache_bytes=0)
    assert generate(exact.engine, requests) == expected
    if dtype == "fp32":
        together = generate(usual.engine, requests)
        assert together != each_alone(usual.engine)
        assert [each.ids for each in together] == [each.ids for each in expected]
