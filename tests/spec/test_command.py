"""A command line as a setting: which of its words are inputs, and how it is started."""

import subprocess
import sys

import pytest

from trainer.errors import InputError
from trainer.spec import command, layers, loading, refs
from trainer.spec.fields import Section, map_refs
from trainer.spec.inputs import Inputs
from trainer.spec.secrets import refuse_secrets


class Settings(Section):
    run: command.Command


def located(words, folder):
    settings = layers.validate(Settings, loading.from_dict({"run": words}, "job.yaml", folder))
    return map_refs(settings, lambda key, ref: refs.locate(ref, folder))


def output_of(words):
    return subprocess.check_output(command.argv(words), env=command.environment(words), text=True).strip()


def test_the_files_that_a_command_names_travel_and_its_other_words_stay_as_they_are(tmp_path):
    (tmp_path / "server.py").write_text("import helper")
    (tmp_path / "helper.py").write_text("")
    (tmp_path / "table.csv").write_text("a")
    (tmp_path / "folder").mkdir()
    others = ["", "--flag", "folder", str(tmp_path), "run:dev", "~nobody", "x" * 5000, "https://a.example/b"]
    settings = located(["python", "server.py", "table.csv", *others], tmp_path)
    inputs = Inputs(settings)
    assert list(inputs.small_files()) == ["inputs/helper.py", "inputs/server.py", "inputs/table.csv"]
    assert inputs.portable(settings).run == ["python", "inputs/server.py", "inputs/table.csv", *others]
    (tmp_path / "helper.py").write_text("changed = True")
    assert Inputs(settings).hashes()["run.1"] != inputs.hashes()["run.1"]


def test_python_is_the_trainers_and_finds_the_runs_packages(tmp_path, monkeypatch):
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages" / "required.py").write_text("")
    (tmp_path / "server.py").write_text("import required, sys; print(sys.executable)")
    monkeypatch.syspath_prepend(tmp_path / "packages")
    assert output_of(located(["python", "server.py"], tmp_path).run) == sys.executable


def test_a_script_is_an_input_and_runs_without_its_mode_but_an_installed_program_is_none(tmp_path):
    (tmp_path / "serve.sh").write_text("#!/bin/sh\necho served $1")
    script = located(["./serve.sh", "once"], tmp_path)
    assert list(Inputs(script).hashes()) == ["run.0"]
    assert output_of(script.run) == "served once"
    (tmp_path / "python3.12").symlink_to(sys.executable)
    installed = located(["./python3.12"], tmp_path)
    assert installed.run == [str(tmp_path / "python3.12")]
    assert not Inputs(installed).hashes()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["python", "servr.py"], r"no such file: .*servr.py; did you mean 'server.py'"),
        (["python server.py"], "each of its arguments as an item"),
        ([], "at least 1 item"),
        (["node", "server.py"], r"server.py:1: this looks like a secret"),
    ],
)
def test_a_bad_command_is_refused(tmp_path, words, cause):
    (tmp_path / "server.py").write_text(f"key = 'hf_{'a' * 34}'")
    with pytest.raises(InputError, match=cause):
        refuse_secrets(located(words, tmp_path))
