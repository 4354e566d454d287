"""What rlk asks of a vLLM server, and how it reads the answers. Text never travels, only token ids."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.text.generation.generator import SamplingParams
from trainer.text.models.routing import route_dtype
from trainer.text.types import Completion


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
        is_ours = choice["prompt_token_ids"] == list(prompt)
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


def scoring_request(tokens: Sequence[int]) -> dict[str, Any]:
    """Return the body of a request for the log-probabilities of given tokens."""
    # With top_k 1 the further token is certain, if the server reports probabilities as it samples them.
    sampling = {"max_tokens": 1, "temperature": 1, "top_k": 1, "seed": 0, "logprobs": 0}
    return {"prompt": list(tokens), "prompt_logprobs": 0, **sampling}


def scores_in(answer: Any, tokens: Sequence[int]) -> tuple[list[float], bool]:
    """Return the log-probabilities of all tokens but the first, and whether it reports processed ones."""
    try:
        (choice,) = answer["choices"]
        pairs = zip(choice["prompt_logprobs"][1:], tokens[1:], strict=True)
        scores = [float(entry[str(token)]["logprob"]) for entry, token in pairs]
        # Two tokens that tie for the first place are both kept, so that each has a half.
        share = math.exp(-choice["logprobs"]["token_logprobs"][0])
    except (LookupError, TypeError, ValueError, OverflowError):
        raise MalformedError(f"its answer has no scores: {answer!r:.200}") from None
    return scores, abs(share - round(share)) < 1e-3
