from typing import Annotated

from pydantic import Field

from trainer.spec.fields import NonNegative, Section
from trainer.spec.job import OptimizerSettings
from trainer.text.settings import PromptJob


class RlooSettings(Section):
    k: Annotated[int, Field(ge=2, strict=True)] = 4
    kl_coef: NonNegative = 0.05


class RlooJob(PromptJob):
    algorithm: RlooSettings = RlooSettings()
    optimizer: OptimizerSettings = OptimizerSettings(lr=1e-6)
