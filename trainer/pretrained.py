"""Load from a hub id or a folder. The supervisor has downloaded every model, so nothing here goes online.

Only the methods that load weights import torch, since `rlk check` reads tokenizers and configurations here.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from trainer.errors import InputError, first_line, suggest
from trainer.spec import refs
from trainer.spec.sections import ModelSettings

if TYPE_CHECKING:
    import torch

transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class PretrainedSource:
    """A Hugging Face model, by hub id or folder, from which its weights, tokenizer and settings load.

    It may be a peft adapter, which is then merged into `base`, or into the model that it names.
    """

    name: str
    revision: str = "main"
    trust_remote_code: bool = False
    random_weights: bool = False
    base: str | None = None
    base_revision: str = "main"
    needs_language_head: bool = True  # a reward model's files have none
    with_towers: bool = False  # whether a multimodal model loads whole, even if it has a class for text alone
    other_tokenizer: "PretrainedSource | None" = None
    config_changes: dict[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, settings: ModelSettings) -> "PretrainedSource":
        """Return the source that a job's `model` section names."""
        is_random = getattr(settings, "weights", None) == "random"
        base = getattr(settings, "base", None), getattr(settings, "base_revision", "main")
        source = cls(str(settings.name), settings.revision, settings.trust_remote_code, is_random, *base)
        named = settings.other_tokenizer()
        other = cls(*named, settings.trust_remote_code) if named else None
        return replace(source, other_tokenizer=other, config_changes=settings.config_changes())

    def folder(self) -> Path:
        """Return the folder of the model's files, which for a hub model is in the cache."""
        if not Path(self.name).is_dir() and not Path(self.name).is_absolute():
            for file in (refs.ADAPTER_CONFIG, "config.json"):
                if isinstance(found := try_to_load_from_cache(self.name, file, revision=self.revision), str):
                    return Path(found).parent
        return Path(self.name)

    def lineage(self) -> list["PretrainedSource"]:
        """Return this source and, if it is an adapter, those under it. The last is a whole model."""
        found = [self]
        while refs.is_adapter(folder := (last := found[-1]).folder()):
            name, revision = (last.base, "main") if last.base else refs.base_of(folder)
            revision = revision if last.base_revision == "main" else last.base_revision
            if name in (each.name for each in found):
                raise InputError(f"the adapter {name} is its own base model; give that as model.base")
            found.append(PretrainedSource(str(name), revision, self.trust_remote_code))
        return found

    def config(self) -> Any:
        """Load the model's configuration, with the job's changes."""
        config, unused = self.lineage()[-1].load(
            AutoConfig, "configuration", return_unused_kwargs=True, **self.config_changes
        )
        if name := next((name for name in self.config_changes if name in unused), None):
            raise InputError(f"model.config: {self.name} has no '{name}'; {suggest(name, config.to_dict())}")
        return config

    def tokenizer(self, **options: Any) -> Any:
        """Load the tokenizer that the job names, or else the model's own."""
        return (self.other_tokenizer or self.holder_of("tokenizer*")).load(
            AutoTokenizer, "tokenizer", **options
        )

    def image_processor(self, **settings: Any) -> Any:
        """Load the image processor of a model that reads images."""
        # The pixels must not depend on whether torchvision happens to be installed.
        return self.load(transformers.AutoImageProcessor, "image processor", backend="pil", **settings)

    def generation_config(self) -> GenerationConfig:
        """Load the model's generation defaults, which are empty if it has none."""
        source = self.holder_of("generation_config.json")
        try:
            return GenerationConfig.from_pretrained(
                str(source.name), revision=source.revision, local_files_only=True
            )
        except OSError:
            return GenerationConfig()

    def language_model(self, device: "torch.device") -> Any:
        """Load the causal or encoder-decoder language model, in fp32."""
        config = self.config()
        if config.is_encoder_decoder:
            return self.model(transformers.AutoModelForSeq2SeqLM, device)
        is_whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (
            self.with_towers
            or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            or any(".language_model." in name for each in self.lineage()[:-1] for name in each._adapter())
        )
        auto_class = (
            transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
        )
        return self.model(
            auto_class, device, unused=() if self.needs_language_head else ("lm_head", "embed_out")
        )

    def multimodal_model(self, dtype: "torch.dtype") -> Any:
        """Load a multimodal model on the CPU with all its parts, some of which `language_model` may omit."""
        return self.model(transformers.AutoModelForImageTextToText, "cpu", dtype)

    def model(
        self,
        auto_class: Any,
        device: "torch.device | str",
        dtype: "torch.dtype | None" = None,
        unused: tuple[str, ...] = (),
        **options: Any,
    ) -> Any:
        """Load the model without dropout, by default in fp32. Only the `unused` weights may be missing."""
        import torch

        from trainer.rl.tensors import align

        device, dtype = torch.device(device), dtype or torch.float32
        if self.random_weights:
            options |= {"dtype": dtype, "trust_remote_code": self.trust_remote_code}
            return auto_class.from_config(self.config(), **options).to(device).eval()
        *adapted, base = self.lineage()
        options = self.config_changes | options
        if device.type == "meta":  # this reads no weight, and transformers has no kernels to fetch for it
            options |= {"device_map": "meta", "use_kernels": False}
        model, report = base.load(auto_class, "model", dtype=dtype, output_loading_info=True, **options)
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
            raise InputError(
                f"{self.name} has no weights for {', '.join(missing[:3])}, "
                f"so it is not a trained {type(model).__name__}"
            )
        if getattr(model, "quantization_method", None) == "bitsandbytes" and device.type != "meta":
            model = model.dequantize(dtype)  # packed weights can be neither trained nor merged
        for adapter in reversed(adapted):
            with torch.no_grad():
                model = adapter._merged_into(model.eval())
        align(model.to(device))
        return model.eval()

    def holder_of(self, pattern: str) -> "PretrainedSource":
        """Return the topmost adapter that has such a file, or else the model under them."""
        *adapted, base = self.lineage()
        return next((each for each in adapted if any(each.folder().glob(pattern))), base)

    def _adapter(self) -> "dict[str, torch.Tensor]":
        import peft  # it takes seconds to import

        if not any(self.folder().glob("adapter_model.*")):  # peft would go on to ask the hub
            raise InputError(f"the adapter {self.name} has no adapter_model.safetensors")
        return peft.load_peft_weights(str(self.folder()), device="cpu")

    def _merged_into(self, model: Any) -> Any:
        """Merge this adapter into a model. peft only warns of weights that do not fit, so this checks."""
        import peft
        import torch

        folder, problem = str(self.folder()), f"the adapter {self.name} does not fit {model.name_or_path}"
        frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
        _fit_embeddings(model, self._adapter())
        ids = {"input_ids": torch.tensor([[1, 2, 3]])}
        ids |= {"decoder_input_ids": ids["input_ids"]} if model.config.is_encoder_decoder else {}
        try:
            config = peft.PeftConfig.from_pretrained(folder)
            if config.is_prompt_learning:
                raise ValueError("it is a learned prompt, which cannot be merged into weights")
            config.base_model_name_or_path = model.name_or_path
            adapted = peft.PeftModel(model, config)
            report = adapted.load_adapter(folder, "default", torch_device="cpu")
            expected = adapted.eval()(**ids)[0]
            model = adapted.merge_and_unload()
        except (ValueError, RuntimeError, TypeError, KeyError) as error:
            raise InputError(f"{problem}: {first_line(error)}") from error
        if strangers := sorted([*report.unexpected_keys, *report.missing_keys]):
            raise InputError(f"{problem}: only one of them has {strangers[0]}")
        if (model(**ids)[0] - expected).abs().max() > 1e-2 * expected.abs().max():
            raise InputError(f"{problem}: merging it changes its outputs, as it does with tied embeddings")
        for name, weight in model.named_parameters():
            weight.requires_grad_(name not in frozen)
        head = model.get_output_embeddings()
        if head is not None and head.weight is not model.get_input_embeddings().weight:
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.name_or_path = str(self.name)  # which a further adapter names as its base
        return model

    def load(self, auto_class: Any, what: str, **options: Any) -> Any:
        """Call a class's `from_pretrained` on this source. `what` names the result in an error."""
        try:
            return auto_class.from_pretrained(
                str(self.name),
                revision=self.revision,
                trust_remote_code=self.trust_remote_code,
                local_files_only=True,
                **options,
            )
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"cannot load the {what} of {self.name}: {cause}") from error


def _fit_embeddings(model: Any, adapter: "dict[str, torch.Tensor]") -> None:
    """Resize a model's embeddings to those that an adapter brings for its added tokens."""
    embeddings = model.get_input_embeddings()
    layer = next(name for name, module in model.named_modules() if module is embeddings)
    for name, weight in adapter.items():
        is_saved = name.endswith((f".{layer}.weight", f".{layer}.base_layer.weight"))
        if is_saved and len(weight) != len(embeddings.weight):
            model.resize_token_embeddings(len(weight), mean_resizing=False)


def label_index(model: str, label: int | str | None, config: Any) -> int:
    """Return the index of the classifier's output that a reward's `label` stands for."""
    labels = {name: int(index) for index, name in config.id2label.items()}
    if label is None and len(labels) == 1:
        return 0
    if isinstance(label, int) and label in labels.values():
        return label
    if label in labels:
        return labels[label]
    cause = "needs a `label`" if label is None else f"has no label '{label}'"
    raise InputError(f"the reward model {model} {cause}; {suggest(str(label).upper(), labels)}")
