"""The settings of the reward `code`."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.data.rows import Row
from trainer.spec.fields import setting
from trainer.text.config.code_tests import tests_of
from trainer.usercode.settings import RewardSettings


class CodeSettings(RewardSettings):
    type: Literal["code"]
    tests: str = setting(
        "tests",
        "The column with a row's tests: a list of assert statements or of {input, output}, or the tests of "
        "MBPP (`test_list`), HumanEval (`test`) or APPS (`input_output`).",
    )
    score: Literal["all", "share"] = setting(
        "all",
        "With `all`, a program scores 1 if it passes every test; with `share`, the share that it passes.",
    )
    timeout_seconds: Annotated[float, Field(gt=0, le=3600)] = setting(
        5.0, "The CPU time that a program may use: for all of a row's calls, or for each standard input."
    )
    memory_mb: Annotated[int, Field(ge=128, le=2**30, strict=True)] = setting(
        1024, "The address space that a program may use, in MiB."
    )

    def check(self, row: Row) -> None:
        tests_of(row, self.tests)
