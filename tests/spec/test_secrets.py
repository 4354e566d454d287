"""Secrets are known by their origin and their form, and rlk's own tokens do not reach users' code."""

import os
import random
import string
from pathlib import Path

import pytest

from tests.support.running import rlk_here, train
from trainer.spec import masking
from trainer.spec.secrets import redact, withhold_tokens

MADE_UP = "madeUp0123456789"
LOOKS = """
import os, subprocess
AT_IMPORT = [name for name in ("HF_TOKEN", "WANDB_API_KEY") if name in os.environ]
def reward(completions, log_extra):
    child = subprocess.check_output("echo ${HF_TOKEN:+hub}${WANDB_API_KEY:+wandb}", shell=True, text=True)
    log_extra("seen", [[*AT_IMPORT, child.strip(), "made" + "Up0123456789"]] * len(completions))
    return [len(AT_IMPORT) + len(child.strip())] * len(completions)
"""


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("AWS_SECRET_ACCESS_KEY", f"/{MADE_UP}", f"/{MADE_UP}"),
        ("OPENAI_API_KEYS", f"{MADE_UP}a, {MADE_UP}b", f"{MADE_UP}b"),
        ("MYSQL_PWD", "made-up-1", "made-up-1"),
        ("GITHUB_PAT", MADE_UP, MADE_UP),
        ("AZURE_STORAGE_CONNECTION_STRING", f"AccountKey={MADE_UP}", f"AccountKey={MADE_UP}"),
        (masking.FROM_A_SECRET + "JUDGE", MADE_UP, MADE_UP),
    ],
)
def test_a_variable_is_known_by_its_name(monkeypatch, name, value, shown):
    monkeypatch.setenv(name, value)
    with withhold_tokens(()):
        assert redact(f"a {shown} b") == "a [secret] b"


@pytest.mark.parametrize(
    ("name", "value"), [("PGPASSWORD", "postgres"), ("OLDPWD", "/made/up/folder/1"), ("SSH_KEY", os.__file__)]
)
def test_ordinary_words_and_paths_are_no_secrets(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert redact(value) == value


def test_a_token_is_masked_whole_by_its_form_and_the_text_around_it_stays():
    draw = random.Random(0)
    lengths = {"hf_": 34, "sk-proj-": 48, "github_pat_": 82, "glpat-": 20, "ghp_": 36, "xoxb-12-34-": 24}
    lengths |= {"sk_live_": 24, "AKIA": 16, "-----BEGIN RSA PRIVATE KEY-----\n": 64}
    for prefix, length in lengths.items():
        token = prefix + "".join(draw.choices(string.ascii_uppercase + string.digits, k=length))
        assert redact(f"use '{token}'.") == "use '[secret]'."
    assert redact("redis://:pass-word@cache:6379") == "redis[secret]cache:6379"
    plain = "task-" + "a" * 40 + " eyJhbGciOiJub25lIn0.eyJhIjoxfQ. http://host:8000/a@b "
    plain += "".join(draw.choices("ACGT", k=500)) + " ACCAGTTGCATTGACGGATC MKAKIAGLLVAAGLLASASIAEEKKPLLG"
    assert redact(plain) == plain


@pytest.mark.parametrize(("shared", "seen", "reward"), [("", [""], 0), ("HF_TOKEN", ["HF_TOKEN", "hub"], 4)])
def test_users_code_gets_only_the_tokens_that_the_job_shares(project, monkeypatch, shared, seen, reward):
    monkeypatch.setenv("HF_TOKEN", MADE_UP + "a")
    monkeypatch.setenv("WANDB_API_KEY", MADE_UP)
    Path("looks.py").write_text(LOOKS)
    run = train(
        "rloo.yaml",
        "run",
        "rewards=[{type: python, function: 'looks.py:reward'}]",
        "train.steps=1",
        f"share_tokens=[{shared}]",
    )
    assert next(iter(run.train_samples))["seen"] == [*seen, "[secret]"]
    assert f'"reward": {reward}.0' in rlk_here("eval", "run", "--json").stdout
    assert os.environ["WANDB_API_KEY"] == MADE_UP
