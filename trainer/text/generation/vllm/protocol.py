"""What rlk asks of a vLLM server, and how it reads the answers. Text never travels, only ids and images."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.data.images import Image
from trainer.text.config.prompts import image_places
from trainer.text.generation.generator import SamplingParams
from trainer.text.models.routing import route_dtype
from trainer.text.types import Completion

if TYPE_CHECKING:
    from trainer.text.data.image_processor import ImageProcessor

# The keys that both of vLLM's routes take at the top of a request.
_AT_THE_TOP = ("model", "return_token_ids", "return_weight_versions")


class MalformedError(Exception):
    """An answer is not what was asked for. Asking again may help."""


class UnusableError(Exception):
    """The server was started in such a way that asking again cannot help."""


@dataclass(frozen=True)
class Mixture:
    """The sizes of a mixture of experts whose routes are replayed."""

    blocks: int
    top_k: int
    experts: int


def completion_request(prompt: Sequence[int], seed: int, params: SamplingParams) -> dict[str, Any]:
    """Return the body of a request for one completion. It overrides every default of the server's model."""
    processor = params.processor
    return {
        "prompt": list(prompt),
        "seed": seed % 2**63,
        "max_tokens": params.max_new_tokens,
        "min_tokens": min(processor.min_new_tokens, params.max_new_tokens),
        "temperature": 0 if params.greedy else processor.temperature,
        "top_k": processor.top_k or 0,
        "top_p": processor.top_p,
        "min_p": processor.min_p or 0,
        "repetition_penalty": 1,
        "ignore_eos": True,  # so that only the job's own stop tokens count
        "stop_token_ids": list(processor.stop_ids),
        "stop": list(params.stop.strings) if params.stop else [],
        "skip_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
    }


def completion_in(
    answer: Any, prompt: Sequence[int], params: SamplingParams, mixture: Mixture | None = None
) -> Completion:
    """Return the completion that answers a `completion_request`, or raise if it is not a whole one."""
    try:
        (choice,) = answer["choices"]
        ids, logprobs, reason = (
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"],
            choice["finish_reason"],
        )
        is_sound = all(type(each) is int for each in ids) and all(map(math.isfinite, logprobs))
        is_ours = choice["prompt_token_ids"] == list(map(int, prompt))
    except (KeyError, TypeError, ValueError):
        raise MalformedError(f"its answer is no completion: {answer!r:.200}") from None
    if not (is_sound and is_ours and 0 < len(ids) == len(logprobs) <= params.max_new_tokens):
        raise MalformedError(
            f"its answer has {len(ids)} tokens and {len(logprobs)} log-probabilities"
            + ", not all of them numbers" * (not is_sound)
            + ", for another prompt" * (not is_ours)
        )
    wants_routes = params.records_routes and reason != "abort"
    routes = _routes_in(choice, len(prompt) + len(ids) - 1, mixture) if mixture and wants_routes else None
    drawn = Completion(ids, logprobs, ids[-1] in params.processor.stop_ids, routes=routes)
    drawn = params.stop.cut(drawn) if params.stop else drawn
    if drawn.stopped or len(ids) == params.max_new_tokens:
        return drawn
    if reason == "length":
        raise UnusableError(
            f"it ended a completion at its context limit, after {len(prompt)} tokens of prompt and "
            f"{len(ids)} of {params.max_new_tokens} new ones; raise its --max-model-len"
        )
    if params.stop and isinstance(choice.get("stop_reason"), str):  # it decodes a little differently
        return Completion(ids, logprobs, True, routes=routes)
    raise MalformedError(f"its answer ends after {len(ids)} tokens with no stop token, as '{reason}'")


def labels_in(answer: Any) -> set[str]:
    """Return the labels of the weights that have drawn an answer's tokens."""
    try:
        return {span["version"] for span in answer["choices"][0]["weight_versions"]}
    except (LookupError, TypeError):
        raise MalformedError(f"its answer does not say which weights drew it: {answer!r:.200}") from None


def _routes_in(choice: dict[str, Any], positions: int, mixture: Mixture) -> np.ndarray:
    """Return the experts that were chosen for each position, which come as a .npy file in base64."""
    if choice.get("routed_experts") is None:
        raise UnusableError(
            "it does not say which experts it chose; start it with --enable-return-routed-experts, "
            "or set sampling.routing_replay to false"
        )
    try:
        routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])), allow_pickle=False)
    except (ValueError, TypeError, EOFError):
        raise MalformedError("its routes cannot be read") from None
    shape = (positions, mixture.blocks, mixture.top_k)
    if routes.shape != shape or routes.min() < 0 or routes.max() >= mixture.experts:
        raise MalformedError(f"its routes are not {shape} numbers of {mixture.experts} experts")
    return np.asarray(routes, route_dtype(mixture.experts))


def with_images(body: dict[str, Any], processor: "ImageProcessor", weights: str) -> dict[str, Any]:
    """Return a request for `/v1/completions` as one for `/inference/v1/generate`, which takes images too.

    The server keeps an image's features under its `uuid`, so that names the `weights` as well.
    """
    images = [token.image for token, _ in image_places(body["prompt"])]
    return {
        "token_ids": processor.collapsed(body["prompt"]),
        "content_parts": [
            {"type": "image_url", "url": _url(each), "uuid": f"{each}/{weights}"} for each in images
        ],
        "sampling_params": {key: each for key, each in body.items() if key not in ("prompt", *_AT_THE_TOP)},
        "model": body["model"],
        "return_token_ids": True,
    }


_url = lru_cache(16)(Image.upright_url)  # the members of a group ask one after another


def as_a_completion(answer: Any, prompt: Sequence[int]) -> dict[str, Any]:
    """Return an answer of `/inference/v1/generate` in the form of one of `/v1/completions`."""
    try:
        (choice,), read = answer["choices"], answer["prompt_token_ids"]
        logprobs = {"token_logprobs": [each["logprob"] for each in choice["logprobs"]["content"] or ()]}
    except (KeyError, TypeError, ValueError):
        raise MalformedError(f"its answer is no completion: {answer!r:.200}") from None
    if read != list(map(int, prompt)):
        raise UnusableError(
            f"it has made other tokens of a prompt's images than rlk has ({len(read or ())} tokens against "
            f"{len(prompt)}). It needs the settings of model.processor; or set sampling.engine=paged"
        )
    of_the_prompt = {"prompt_token_ids": read, "prompt_logprobs": answer.get("prompt_logprobs")}
    return {"choices": [choice | of_the_prompt | {"logprobs": logprobs}]}


def first_scored(tokens: Sequence[int]) -> int:
    """Return the place of a probe's first token that is compared: its second, or that after its image."""
    return max((places[-1] + 1 for _, places in image_places(tokens)), default=1)


def scoring_request(tokens: Sequence[int]) -> dict[str, Any]:
    """Return the body of a request for the log-probabilities of given tokens."""
    # With top_k 1 the further token is certain, if the server reports probabilities as it samples them.
    sampling = {"max_tokens": 1, "temperature": 1, "top_k": 1, "seed": 0, "logprobs": 0}
    return {"prompt": list(tokens), "prompt_logprobs": 0, **sampling}


def scores_in(answer: Any, tokens: Sequence[int]) -> tuple[list[float], bool]:
    """Return the log-probabilities of the tokens from `first_scored` on, and whether they are processed."""
    try:
        (choice,) = answer["choices"]
        first = first_scored(tokens)
        pairs = zip(choice["prompt_logprobs"][first:], tokens[first:], strict=True)
        scores = [float(entry[str(int(token))]["logprob"]) for entry, token in pairs]
        # Two tokens that tie for the first place are both kept, so that each has a half.
        share = math.exp(-choice["logprobs"]["token_logprobs"][0])
    except (LookupError, TypeError, ValueError, OverflowError):
        raise MalformedError(f"its answer has no scores: {answer!r:.200}") from None
    return scores, abs(share - round(share)) < 1e-3
