"""Stored curves of loss, gradient norm, reward and KL, which `make same-bits ARGS="--store FILE"` writes.

Processors round differently, so tests compare them closely, and `make same-bits` bit for bit.
"""

import json
from pathlib import Path

import pytest


def stored(name):
    return json.loads((Path(__file__).parent / f"{name}.json").read_text())


def columns(records):
    steps = [record for record in records if record["split"] == "train"]
    return {
        name: [step[name] for step in steps]
        for name in ("loss", "grad_norm", "reward", "kl")
        if steps[0].get(name) is not None
    }


def assert_close(found, expected):
    for name, values in expected.items():
        assert found[name] == pytest.approx(values, rel=2e-3, abs=2e-5), name
