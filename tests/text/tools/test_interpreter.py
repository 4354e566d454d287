"""The tool `python`: what the model reads of its programs."""

import asyncio

import psutil
import pytest
from transformers.utils import get_json_schema

from tests.support.running import wait_until
from trainer.text.tools import interpreter
from trainer.usercode import sandbox


def test_its_schema_asks_for_code():
    schema = get_json_schema(interpreter.python)["function"]
    assert (schema["name"], schema["parameters"]["required"]) == ("python", ["code"])


@pytest.mark.parametrize(
    ("code", "read"),
    [
        ("print(1); 2 + 3", "1\n5"),
        ("x = 1", "The program printed nothing."),
        ("print(object()); exit(2)", "<object object at 0x...>\nThe program exited with the status 2."),
        (
            "raise KeyError",
            'Traceback (most recent call last):\n  File "main.py", line 1, in <module>\n'
            "    raise KeyError\nKeyError",
        ),
        ("print('a' * 10_007)", f"{'a' * 5000}\n[7 characters left out]\n{'a' * 5000}"),
        ("while True: print(1)", "The program was stopped at its time limit of 0.1 seconds."),
        (5, "The argument 'code' must be a string."),
    ],
    ids=["value", "silent", "status", "error", "long", "endless", "number"],
)
def test_the_model_reads_output_errors_and_limits(code, read, monkeypatch):
    monkeypatch.setattr(interpreter, "LIMITS", sandbox.Limits(0.1))
    assert asyncio.run(interpreter.python(code)) == read


def test_a_call_blocks_no_loop_and_its_program_ends_when_it_is_cancelled(monkeypatch):
    monkeypatch.setattr(interpreter, "LIMITS", sandbox.Limits(999))
    interpreter.prepare()
    before = set(psutil.Process().children())

    async def give_up():
        call = asyncio.create_task(interpreter.python("import time; time.sleep(999)"))
        while not (started := set(psutil.Process().children()) - before):
            await asyncio.sleep(0.01)
        call.cancel()
        return started

    started = asyncio.run(give_up())
    assert wait_until(lambda: not any(each.is_running() for each in started))
