from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from trainer.errors import require
from trainer.methods.gec import corpus
from trainer.methods.gec.corpus import Corpus
from trainer.methods.gec.corrupting import corrupted
from trainer.methods.gec.labels import Vocabulary
from trainer.spec import refs
from trainer.spec.fields import (
    Count,
    FileRef,
    Fraction,
    ModelRef,
    Natural,
    NonNegative,
    Positive,
    Section,
)
from trainer.spec.job import Decay, Job, ModelSettings, TrainSettings
from trainer.spec.sources import is_here


class CorpusRef(FileRef):
    __slots__ = ()

    def companions(self, path: Path) -> list[Path]:
        return corpus.references_beside(path) if path.suffix == ".src" else []


class Aligned(Section):
    source: FileRef
    references: Annotated[list[FileRef], Field(min_length=1)]


class Clean(Section):
    """Correct sentences, one a line, which rules give errors."""

    clean: FileRef
    copies: Count = 8


def _form(given: Any) -> str:
    if isinstance(given, dict | Section):
        return "(clean)" if "clean" in dict(given) else "(aligned)"
    return "(list)" if isinstance(given, list) else "(file)"


_Forms = (
    Annotated[CorpusRef, Tag("(file)")]
    | Annotated[Aligned, Tag("(aligned)")]
    | Annotated[Clean, Tag("(clean)")]
)
_Several = Annotated[list[Annotated[_Forms, Discriminator(_form)]], Field(min_length=1), Tag("(list)")]
Sources = Annotated[_Forms | _Several, Discriminator(_form)]


class CorpusData(Section):
    train: Sources
    val: Sources | None = None
    test: Sources | None = None
    columns: dict[str, str] = Field(default_factory=dict)

    def read(self, split: str) -> Corpus:
        named, found = getattr(self, split), Corpus()
        for entry in named if isinstance(named, list) else [named]:
            if isinstance(entry, Clean):
                found.sentences += corrupted(Path(entry.clean), entry.copies)
            elif isinstance(entry, Aligned):
                found.sentences += corpus.aligned(Path(entry.source), list(map(Path, entry.references)))
            else:
                found.add(Path(entry), self.columns)
        return found


class TaggerSettings(ModelSettings):
    name: ModelRef = ModelRef("FacebookAI/roberta-base")
    # These two choose the labels of a bare encoder; a trained tagger keeps its own.
    labels: FileRef | None = None
    max_word_labels: Natural = 5000
    dropout: Decay = 0.1
    freeze_embeddings: bool = False


class CorrectionSettings(Section):
    rounds: Count = 10


class TaggerTraining(Section):
    head_lr: NonNegative | None = None  # None is optimizer.lr


class SupervisedSettings(TaggerTraining):
    frozen_epochs: NonNegative = 0.0


class RewardTable(Section):
    correct: float = 10.0
    fn_penalty: float = 0.0
    out_of_range_penalty: float = -10.0
    scale: Positive = 1.0


class ReinforceSettings(TaggerTraining):
    actions: Literal["search", "sample"] = "search"
    search_keep: bool = False
    baseline: bool = False
    gamma: Fraction = 0.95
    max_episode_steps: Count = 5
    reward: RewardTable = RewardTable()
    log_every: Count = 10

    @model_validator(mode="after")
    def _settings_fit_the_actions(self) -> Self:
        if self.search_keep and self.actions != "search":
            raise ValueError("search_keep has no effect unless actions is `search`")
        return self


class TaggerJob(Job):
    shares_with_first = (("data", "train"), ("data", "val"), ("data", "test"), ("data", "columns"))

    model: TaggerSettings = TaggerSettings()
    data: CorpusData
    evaluation: CorrectionSettings = CorrectionSettings()
    algorithm: TaggerTraining

    @model_validator(mode="before")
    @classmethod
    def _the_best_step_is_exported(cls, given: Any) -> Any:
        data, train = (given.get(name, {}) if isinstance(given, dict) else None for name in ("data", "train"))
        if isinstance(data, dict) and isinstance(train, dict) and data.get("val"):
            return given | {"train": {"best": {"metric": "gleu"}} | train}
        return given

    def eval_splits(self) -> list[str]:
        return [split for split in ("val", "test") if getattr(self.data, split)]

    def edits_text(self) -> bool:
        return True

    def read_data(self) -> dict[str, list[dict[str, Any]]]:
        for module in ("gymnasium", "lemminflect", "nltk", "rapidfuzz"):
            require(module, "gec", f"the method '{self.method}'")
        if self.model.labels and not refs.is_remote(self.model.labels):
            Vocabulary.read(Path(self.model.labels))
        return {
            split: [sentence.record() for sentence in self.data.read(split).sentences]
            for split in ("train", *self.eval_splits())
            if is_here(getattr(self.data, split))
        }


class GecSftJob(TaggerJob):
    algorithm: SupervisedSettings = SupervisedSettings()
    train: TrainSettings = TrainSettings(batch_size=128)


class GecJob(TaggerJob):
    algorithm: ReinforceSettings = ReinforceSettings()
    train: TrainSettings = TrainSettings(batch_size=200)
