"""A causal or encoder-decoder model, with the two things that RL asks of it: score, and decode."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from trainer.engine.distributed.context_parallel import ContextGroup
from trainer.engine.distributed.sharding import Shards
from trainer.engine.hardware import to_device
from trainer.errors import InputError
from trainer.text.kernels import load_kernels
from trainer.text.kernels.packed import packed_attention
from trainer.text.models.decoders import Decoder, DecoderOutput, PlainDecoder, Seq2SeqDecoder, lay_out_seq2seq
from trainer.text.models.experts import router_sums
from trainer.text.models.fsdp import FsdpModel
from trainer.text.models.head import LmHead, ModelOutput, is_separable
from trainer.text.models.hybrid import Unpacker, unpack_for_recurrent_layers
from trainer.text.models.layout import (
    PADDED_ATTENTION,
    Layout,
    choose_rope_by_row,
    copies_in_pack,
    pack,
    pad,
    scored_flags,
)
from trainer.text.models.llama import fuse_llama_layers, has_llama_blocks
from trainer.text.models.mixed_precision import MixedPrecisionModel, held_rounded, without_weights
from trainer.text.models.parallel import own_inputs
from trainer.text.models.parts import text_attention, tower_weights
from trainer.text.models.routing import follows_routes, routes_in_a_pass
from trainer.text.models.stored import Nf4Weights, StoredWeights
from trainer.text.models.vision import ImageEncoder, Piece, inputs_for, placed
from trainer.text.types import Group, Prompt

if TYPE_CHECKING:
    from trainer.text.data.image_processor import ImageProcessor

_IMAGE_TOLERANCE = 5e-3


class SupportsPredict(Protocol):
    """Something that can score given completions: a language model, or a view of one."""

    def predict(self, groups: Sequence[Group]) -> ModelOutput:
        """Return the model's state before each of the groups' N predicted tokens, laid end to end."""


class Policy(SupportsPredict, Protocol):
    """Something that can score completions, and decode new ones in the simple engine."""

    def decoder(
        self, prompts: Sequence[Sequence[int]], group_size: int, width: int, new_tokens: int
    ) -> Decoder:
        """Return a decoder of `group_size` sequences for each prompt, padded to `width`."""


@dataclass(frozen=True)
class Execution:
    """How a model computes. None of it changes the maths."""

    dtype: torch.dtype = torch.float32
    shares_prefix: bool = False  # the fast path
    shards: Shards | None = None
    kernels: str = "torch"  # or "triton"
    plain_kernels: frozenset[str] = frozenset()  # the operations that stay plain with "triton"
    context_group: ContextGroup | None = None  # the ranks that split the model's passes


class LanguageModel:
    """A transformers model that scores and decodes.

    `master` holds the fp32 weights that are trained, saved and exported. `module` is the copy that computes.
    """

    def __init__(
        self,
        master: Any,
        execution: Execution,
        constants: Collection[nn.Parameter] = (),
        stored: StoredWeights | None = None,
        *,
        quantized: bool = False,
        images: ImageEncoder | None = None,
    ) -> None:
        """`constants` are weights that nothing will ever change, so they are held only as they compute.

        With `stored`, `master` has stand-ins for its weights, and each rank reads what it keeps from there.
        An encoder of `images` gets this model's tower, unless it has that of another copy already.
        """
        is_own = images is not None and images.module is None
        self.images, self._tower_version = images, -1
        self.trains_tower = is_own and any(each.requires_grad for each in tower_weights(master).values())
        self.execution, self.is_seq2seq = execution, bool(master.config.is_encoder_decoder)
        self.vocabulary, self.hidden_size = master.get_output_embeddings().weight.shape
        self._head_is_separable = is_separable(master)
        stock = master.config._attn_implementation
        self._decodes_with = PADDED_ATTENTION if execution.shares_prefix and stock == "sdpa" else stock
        dtype, shards, packed = execution.dtype, execution.shards, execution.shares_prefix
        self._stored, self._nf4 = stored, Nf4Weights(master, dtype, stored) if quantized else None
        rounded, in_4_bits = held_rounded(master, constants), self._nf4.weights if self._nf4 else set()
        unread = {
            weight: dtype if weight in rounded else torch.float32
            for weight in (stored.holds(master) - in_4_bits if stored else ())
        }
        self._precision_wrapper: MixedPrecisionModel | FsdpModel
        if not shards:
            for weight, held_as in unread.items():
                weight.data = torch.empty_like(weight, dtype=held_as)
            if stored:
                stored.fill(dict(master.named_parameters(remove_duplicate=False)), but=in_4_bits)
            self._precision_wrapper = MixedPrecisionModel(master, dtype, packed=packed, constants=constants)
        else:
            self._precision_wrapper = FsdpModel(master, dtype, shards, packed=packed, unread=unread)
        if shards and stored:
            stored.fill(self._precision_wrapper.compute_weights())
        if self._nf4:
            self._nf4.attach(self._precision_wrapper.module)
        self.module, self.device = self._precision_wrapper.module, self._precision_wrapper.device
        self.skeleton = master  # a module to copy the structure from, which has none of our changes
        self.version = 0  # counts the changes to the weights
        self._has_long_rope = choose_rope_by_row(self.module)
        self._kernels = load_kernels(execution.kernels, execution.plain_kernels)
        # Only the model that has sampled should take a group's `routes`, and only a mixture of experts can.
        self.replays_routes, self._takes_routes = False, bool(follows_routes(self.module))
        self.is_hybrid = unpack_for_recurrent_layers(self.module)
        if packed and has_llama_blocks(master):
            fuse_llama_layers(self.module, self._kernels)
        if images and is_own and not self.trains_tower:
            images.take_tower(master, self.compute_weights(), dtype)

    @classmethod
    def frozen(
        cls,
        master: Any,
        execution: Execution,
        stored: StoredWeights | None = None,
        *,
        quantized: bool = False,
        images: ImageEncoder | None = None,
    ) -> "LanguageModel":
        """Return a model that is never trained, and so keeps only the weights that it computes with."""
        master.requires_grad_(False)
        constants = list(master.parameters()) if stored or quantized else []  # others are rounded anyway
        model = cls(master, execution, constants, stored, quantized=quantized, images=images)
        model.skeleton = without_weights(master)
        model._precision_wrapper.freeze()
        return model

    @property
    def master(self) -> Any:
        return self._precision_wrapper.master

    def named_parameters(self, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the fp32 weights by name, or this rank's shards of them."""
        return ((prefix + name, weight) for name, weight in self._precision_wrapper.weights.items())

    def refresh(self, *, frozen_too: bool = False) -> None:
        """Bring the computing copy up to date. Every rank must, after the weights change."""
        self._precision_wrapper.refresh(frozen_too=frozen_too)
        self.version += 1

    def compute_weights(self) -> dict[str, Tensor]:
        """Return the compute copy's weights, or this rank's shards, a tied one under each of its names."""
        return self._precision_wrapper.compute_weights()

    def predict(self, groups: Sequence[Group]) -> ModelOutput:
        """Return the model's state before each of the groups' N predicted tokens, laid end to end."""
        hidden, logits = self._precision_wrapper.run(partial(self._hidden_states, groups))
        if logits is not None:
            return ModelOutput(hidden, logits.__getitem__, self.vocabulary, self._kernels)
        head, group = LmHead(self.module), self._sharing_with
        return ModelOutput(hidden, lambda rows: head(hidden[rows]), self.vocabulary, self._kernels, group)

    def routing(self, groups: Sequence[Group]) -> tuple[Tensor, Tensor]:
        """Return the `router_sums` of a mixture of experts over all the tokens of the groups."""
        return self._precision_wrapper.run(partial(self._routing, groups))

    def gather_for_decoding(self) -> None:
        """Make sure that this rank can decode alone. With a sharded model, every rank must call this."""
        self._precision_wrapper.to_decode()
        self.sync_tower()

    def sync_tower(self) -> None:
        """Give `images` the present weights of a tower that is trained. Every rank must call this."""
        if self.images and self.trains_tower and self._tower_version != self.version:
            self.images.take_tower(self.skeleton, self.compute_weights(), self.execution.dtype)
            self._tower_version = self.version

    def drop_gathered(self) -> None:
        """Leave this rank with nothing but its shards of every sharded model. Every rank must call this."""
        if isinstance(self._precision_wrapper, FsdpModel):
            self._precision_wrapper.drop_gathered()

    def decoder(
        self, prompts: Sequence[Sequence[int]], group_size: int, width: int, new_tokens: int
    ) -> Decoder:
        """Return a decoder of `group_size` sequences for each prompt, with the prompts padded to `width`."""
        module = self._precision_wrapper.to_decode()
        if self.is_seq2seq:
            return Seq2SeqDecoder(partial(_forward, module), module, prompts, group_size, width)
        forward = partial(self._forward_padded, module)
        return PlainDecoder(forward, prompts, group_size, width, self.device, self.images)

    @property
    def _sharing_with(self) -> ContextGroup | None:
        """The ranks that share the present pass, if any do."""
        group = self.execution.context_group
        return group if group and group.is_sharing else None

    def _forward_padded(self, module: Any, predicting: Tensor, **inputs: Any) -> tuple[DecoderOutput, Any]:
        """Run `_forward` with transformers' own attention, also where the model trains on packed rows."""
        config = module.config
        trains_with = text_attention(config, config._attn_implementation)
        config._attn_implementation = text_attention(config, self._decodes_with)
        try:
            return _forward(module, predicting, **inputs)
        finally:
            config._attn_implementation = trains_with

    def _layout(self, groups: Sequence[Group]) -> Layout:
        if self.is_seq2seq:
            return lay_out_seq2seq(self.module, groups)
        if self.execution.shares_prefix:
            fused = self._kernels.fuses("varlen_attention")
            layout = pack(groups, self.device, partial(packed_attention, fused=fused))
            layout.inputs.update({"unpacker": Unpacker(layout.spans, self.device)} if self.is_hybrid else {})
        else:
            layout = pad(groups, self.device, with_positions=self._has_long_rope or bool(self.images))
        if images := self.images:
            images = (
                ImageEncoder(images.processor, self.module, has_gradient=True)
                if self.trains_tower
                else images
            )
            ids = layout.ids
            pieces = (
                Piece(
                    [*ids[each.prefix.start : each.prefix.stop], *ids[each.own.start : each.own.stop]],
                    range(len(each.prefix), each.keys),
                    each.own.start,
                )
                for each in layout.spans
            )
            layout.inputs["images"] = images.place(pieces, len(ids))
        return layout

    def _routing(self, groups: Sequence[Group]) -> tuple[Tensor, Tensor]:
        # A layout leaves each last token out, and the router is to see that too.
        groups = [Group(group.prompt, [[*each, 0] for each in group.completions]) for group in groups]
        inputs = self._layout(groups).inputs
        if self.execution.shares_prefix:
            copies = to_device(torch.tensor(copies_in_pack(groups)), self.device)
        else:
            copies = inputs["attention_mask"].flatten()
        if group := self._sharing_with:
            inputs, copies = own_inputs(inputs, group), group.own_slice(copies)
        with placed(self.module, inputs.pop("images", None)):
            result = self.module(**inputs, output_router_logits=True, logits_to_keep=1, use_cache=False)
        if not getattr(result, "router_logits", None):
            raise InputError("the model gives no router logits; set model.router_aux_loss_coef to 0")
        top_k = self.module.config.get_text_config().num_experts_per_tok
        counts, probabilities = router_sums(result.router_logits, copies, top_k)
        if group:
            counts, probabilities = (group.gather(each[None]).sum(0) for each in (counts, probabilities))
        # FSDP gathers a block for the backward pass only when a gradient reaches the block's output.
        return counts, probabilities + 0 * result.logits.float().mean()

    def _hidden_states(self, groups: Sequence[Group]) -> tuple[Tensor, Tensor | None]:
        """Return the [N, H] hidden states, and their logits if the head cannot run apart."""
        layout = self._layout(groups)
        predicting, scored = layout.predicting, scored_flags(groups)
        if scored is not None:
            predicting = predicting[to_device(scored.nonzero()[:, 0], self.device)]
        wanted, inputs = not self._head_is_separable, layout.inputs
        if self.replays_routes and self._takes_routes:
            width = None if self.execution.shares_prefix else inputs["input_ids"].shape[1]
            if (routes := routes_in_a_pass(groups, width)) is not None:
                inputs = inputs | {"routes": to_device(torch.from_numpy(routes), self.device)}
        if group := self._sharing_with:
            inputs = own_inputs(inputs, group)
        output, _ = _forward(self.module, predicting, wanted, group, **inputs, use_cache=False)
        return output.hidden, output.logits if wanted else None


class ImageTrial:
    """This compares rlk's passes over an image with transformers' own, at every token, for an fp32 model.

    A mistake that the sampler and the trainer share would show nowhere else.
    """

    @torch.no_grad()
    def __init__(self, master: Any, processor: "ImageProcessor") -> None:
        self._master, self._images = master, ImageEncoder(processor, master)
        self._ids = processor.between("a b", processor.probe, "c d")
        inputs = inputs_for(master, processor.inputs(processor.probe, "a b", "c d"))
        if list(map(int, self._ids)) != inputs["input_ids"][0].tolist():
            raise ValueError("its processor changes the text around an image")
        everywhere = torch.arange(len(self._ids), device=master.device)
        self._expected = _forward(master, everywhere, False, **inputs, use_cache=False)[0].hidden

    @torch.no_grad()
    def passes(self, execution: Execution) -> bool:
        """Say whether the model, computing in this way, has transformers' states but for rounding."""
        model, expected = LanguageModel(self._master, execution, images=self._images), self._expected
        found = model.predict([Group(Prompt(self._ids[:1]), [[*self._ids[1:], 0]])]).hidden
        return bool(((found - expected).norm(dim=1) <= _IMAGE_TOLERANCE * expected.norm(dim=1)).all())


def _forward(
    module: Any, predicting: Tensor, logits: bool = True, group: ContextGroup | None = None, **inputs: Any
) -> tuple[DecoderOutput, Any]:
    """Run a model at the positions `predicting`, picked at the head's input so that any cap still applies.

    With a `group`, the inputs are this rank's slice of a row, and the positions are those of the whole row.
    """
    picked = []

    def pick(head: Any, arguments: tuple[Tensor]) -> Tensor:
        states = arguments[0].flatten(0, 1)
        picked.append((group.gather(states) if group else states).index_select(0, predicting))
        return picked[0][None] if logits else picked[0][None, :0]

    if getattr(module.config.get_text_config(), "output_router_logits", False):
        inputs["output_router_logits"] = False  # transformers' own balancing loss fails on a cached prefix
    with (
        module.get_output_embeddings().register_forward_pre_hook(pick),
        placed(module, inputs.pop("images", None)),
    ):
        result = module(**inputs)
    return DecoderOutput(result.logits.squeeze(0), picked[0]), getattr(result, "cache", None)
