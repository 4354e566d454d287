import json
import shutil

import pytest

from tests.support.running import load
from trainer.assets import JOBS


@pytest.mark.parametrize("name", ["imdb-ppo", "imdb-nlpo", "commongen-ppo", "commongen-nlpo"])
def test_recipe_loads_beside_the_data_that_it_describes(tmp_path, name):
    folder = shutil.copytree(JOBS / "recipes", tmp_path / "recipes")
    row = {"prompt": "generate a sentence with: dog ball.", "references": ["A dog has a ball."]}
    for data, suffix, line in (("imdb", "txt", "The film"), ("commongen", "jsonl", json.dumps(row))):
        (folder / data).mkdir()
        for split in ("train", "val", "test"):
            (folder / data / f"{split}.{suffix}").write_text(f"{line}\n")
    task, method = name.split("-")
    stages = load(folder / f"{name}.yaml").stages()
    assert [stage.method for stage in stages] == (["sft", method] if task == "commongen" else [method])
    for stage in stages:
        assert len(stage.read_data()["val"]) == 1
