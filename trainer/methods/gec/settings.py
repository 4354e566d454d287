"""The settings of `gec-sft` and `gec`."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from trainer.errors import require
from trainer.methods.gec import corpus
from trainer.methods.gec.corpus import Corpus, corrupted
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
    setting,
)
from trainer.spec.job import ExportTraits, Job
from trainer.spec.sections import Decay, ModelSettings, TrainSettings
from trainer.spec.sources import Encoding, columns_setting, encoding_setting, is_here


class CorpusRef(FileRef):
    __slots__ = ()

    def companions(self, path: Path) -> list[Path]:
        return corpus.references_beside(path) if path.suffix == ".src" else []


class Aligned(Section):
    source: FileRef = setting(..., "The file of sentences to correct, one a line.")
    references: Annotated[list[FileRef], Field(min_length=1)] = setting(
        ..., "The files of corrections, line for line with the source."
    )


class Clean(Section):
    """A file of correct sentences, one a line, to which rules add errors."""

    clean: FileRef = setting(..., "The file of correct sentences.")
    copies: Count = setting(8, "The number of copies of each sentence, most of which are given errors.")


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
CorpusSources = Annotated[_Forms | _Several, Discriminator(_form)]


class SentenceFilter(Section):
    """Which of the training sentences are used. Evaluation scores all of its own."""

    min_words: Count = setting(1, "Sentences with fewer words are left out.")
    max_words: Count | None = setting(None, "Sentences with more words are left out.")
    min_similarity: Fraction = setting(
        0.0,
        "A sentence is left out if it shares, on average, less than this of its characters with a reference.",
    )
    solvable: bool = setting(False, "Whether sentences that the tagger's labels cannot correct are left out.")
    correct_examples_percent: Annotated[float, Field(ge=0, le=100, strict=True)] = setting(
        100.0, "The percentage of the sentences without errors that is kept."
    )

    @model_validator(mode="after")
    def _lengths_are_in_order(self) -> Self:
        if self.max_words and self.min_words > self.max_words:
            raise ValueError(f"min_words ({self.min_words}) is above max_words ({self.max_words})")
        return self


class CorpusData(Section):
    train: CorpusSources = setting(..., "The training sentences: one corpus, or a list of them.")
    val: CorpusSources | None = setting(None, "The validation sentences.")
    test: CorpusSources | None = setting(
        None, "The test sentences, which are scored only before and after training."
    )
    columns: dict[str, str] = columns_setting()
    encoding: Encoding | None = encoding_setting()
    filter: SentenceFilter = setting(SentenceFilter(), "Which training sentences are used.")

    def read(self, split: str) -> Corpus:
        named, found = getattr(self, split), Corpus()
        for entry in named if isinstance(named, list) else [named]:
            if isinstance(entry, Clean):
                found.sentences += corrupted(Path(entry.clean), entry.copies, self.encoding)
            elif isinstance(entry, Aligned):
                references = list(map(Path, entry.references))
                found.sentences += corpus.aligned(Path(entry.source), references, self.encoding)
            else:
                found.add(Path(entry), self.columns, self.encoding)
        return found


class TaggerSettings(ModelSettings):
    name: ModelRef = setting(
        ModelRef("FacebookAI/roberta-base"),
        "An encoder or a trained tagger: a hub id, a folder, or `run:RUN`.",
    )
    labels: FileRef | None = setting(
        None,
        "A file of edit labels for a bare encoder; null takes them from the data. A trained tagger keeps "
        "its own.",
    )
    max_word_labels: Natural = setting(
        5000, "The most append and replace labels that a bare encoder takes from the data."
    )
    dropout: Decay = setting(0.1, "The dropout rate in updates. Rollouts have none.")
    retired_keys: ClassVar[dict[str, tuple[Any, ...]]] = {
        "lora": (None,),
        "keyed_dropout": ("auto", True, False),
    }
    freeze_embeddings: bool = setting(False, "Whether the encoder's word embeddings stay frozen.")


class CorrectionSettings(Section):
    rounds: Count = setting(10, "The most rounds of edits for a sentence.")


class TaggerTraining(Section):
    head_lr: NonNegative | None = setting(
        None, "The learning rate of the tagging head; null is `optimizer.lr`."
    )


class SupervisedSettings(TaggerTraining):
    frozen_epochs: NonNegative = setting(0.0, "The number of epochs at the start that train the head alone.")


class RewardTable(Section):
    progress: Literal["distance", "gaussian", "gleu"] = setting(
        "distance",
        "An edit earns the fall in the edit `distance` d to a reference, the rise in the `gaussian` "
        "exp(-d^2 / (2 * its length)), or the rise in the sentence's Google `gleu`.",
    )
    distance_penalty: NonNegative = setting(
        0.0, "Changing nothing in a sentence that has errors also costs this times its edit distance."
    )
    correct: float = setting(10.0, "The reward for keeping every word of a correct sentence.")
    fn_penalty: float = setting(0.0, "The reward for changing nothing in a sentence that has errors.")
    out_of_range_penalty: float = setting(-10.0, "The reward for making a sentence too short or too long.")
    scale: Positive = setting(1.0, "The factor on every reward.")


class ReinforceSettings(TaggerTraining):
    actions: Literal["search", "closest", "sample"] = setting(
        "closest",
        "Whether edits are drawn from those that a search finds helpful, from those of them that lower the "
        "distance most, or from the whole policy.",
    )
    search_keep: bool = setting(False, "Whether the search may keep a word that it could mend.")
    baseline: bool = setting(False, "Whether the mean return of the step's other episodes is subtracted.")
    gamma: Fraction = setting(0.95, "The discount for each round of edits.")
    max_episode_steps: Count = setting(5, "The most rounds of edits in an episode.")
    reward: RewardTable = setting(RewardTable(), "The rewards of the correction environment.")
    log_every: Count = setting(
        10, "The number of steps between the histograms and rendered episodes that trackers get."
    )

    @model_validator(mode="after")
    def _settings_fit_the_actions(self) -> Self:
        if self.search_keep and self.actions == "sample":
            raise ValueError("search_keep has no effect unless actions is `search` or `closest`")
        return self


class TaggerJob(Job):
    may_be_exact: ClassVar[bool] = True
    shares_with_first = tuple(
        ("data", key) for key in ("train", "val", "test", "columns", "encoding")
    ) + tuple(("data", "filter", key) for key in SentenceFilter.model_fields)

    model: TaggerSettings = TaggerSettings()
    data: CorpusData = setting(..., "The data to train and evaluate on.")
    evaluation: CorrectionSettings = setting(
        CorrectionSettings(), "How evaluation and prediction correct a sentence."
    )
    algorithm: TaggerTraining = setting(..., "The method's own hyperparameters.")

    @model_validator(mode="before")
    @classmethod
    def _the_best_step_is_exported(cls, given: Any) -> Any:
        data, train = (given.get(name, {}) if isinstance(given, dict) else None for name in ("data", "train"))
        if isinstance(data, dict) and isinstance(train, dict) and data.get("val"):
            return given | {"train": {"best": {"metric": "gleu"}} | train}
        return given

    def eval_splits(self) -> list[str]:
        return [split for split in ("val", "test") if getattr(self.data, split)]

    def export_traits(self) -> ExportTraits:
        return ExportTraits(line_for_line=True, views=("text", "marked"))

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
