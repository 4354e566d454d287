"""Turn samples into what the report's script draws: groups of rollouts, each a list of turns."""

import json
import re
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any

from trainer.runs.records import Record, readable
from trainer.runs.reporting.console import finite, number, printable
from trainer.spec.masking import masked

MOST_CHARACTERS = 12_000  # of one text
IMAGE = re.compile(r"\[(sha256:[0-9a-f]{64})\]")  # what stands for one in a turn's text
# The columns of a sample that are not listed among its facts, since they are shown in another way.
_OWN_PLACE = {
    "step",
    "group",
    "source",
    "row",
    "prompt",
    "completion",
    "messages",
    "tool_calls",
    "reward",
    "rewards",
    "advantage",
    "dropped",
}
_AGENTS_COLUMNS = {"branches", "status", "error"}
_AGENT_FAILURES = {
    "limit": "the agent gave up at a limit",
    "crash": "the agent crashed",
    "timeout": "the agent timed out",
    "silent": "the agent got no reply",
}
_CALL_FAILURES = {"error": "failed", "timeout": "timed out", "unknown": "no such tool"}

# A role and what it says. The role's first word decides how the page draws the turn.
Turn = tuple[str, str]


def prompt_key(sample: Record) -> str:
    """Return a short name for a sample's source, row and prompt, which is the same in every report.

    The prompt tells apart the rows of two files of one name, and the tasks that an environment makes. It is
    left out where an environment's `reset` has added to a file's row, since that differs each time.
    """
    row = sample.get("row")
    is_from_a_file = row is not None and not re.fullmatch(r"task \d+", str(row))
    was_reset = any(not call["turn"] for call in sample.get("tool_calls") or ())
    prompt = None if is_from_a_file and was_reset else sample["prompt"]
    return blake2b(ascii((sample.get("source"), row, prompt)).encode(), digest_size=6).hexdigest()


def shown(group: Sequence[Record], labels: Sequence[str] = ()) -> Record:
    """Return some rollouts of one prompt as the page's script reads them, each with its label if given."""
    samples = masked(list(map(readable, group)))
    rollouts = [
        _rollout(each) | {"tokens": _sampled_tokens(whole)}
        for each, whole in zip(samples, group, strict=True)
    ]
    for rollout, label in zip(rollouts, labels, strict=False):
        rollout["label"] = _text(label)
    return {
        "step": group[0].get("step"),
        "key": prompt_key(group[0]),
        "prompt": _turns(samples[0]["prompt"], "prompt"),
        "rollouts": rollouts,
        **_place(samples[0]),
    }


def shown_columns(sample: Record) -> Record:
    """Return a sample that is no rollout, such as a preference pair, in the form that `shown` gives."""
    sample = masked(readable(sample))
    place = _place(sample) if "row" in sample else {}  # without a row, `source` may be a method's own column
    columns = {name: value for name, value in sample.items() if name not in place}
    prompt = _turns(columns.pop("prompt"), "prompt") if "prompt" in columns else []
    texts = {name: value for name, value in columns.items() if isinstance(value, str) or _is_chat(value)}
    facts = _facts({name: value for name, value in columns.items() if name not in texts})
    parts = [
        {"label": _text(name), "turns": _turns(value, "text"), "facts": []} for name, value in texts.items()
    ]
    return {"prompt": prompt, "rollouts": parts + [{"turns": [], "facts": facts}] * bool(facts)} | place


def _place(sample: Record) -> Record:
    """Return a sample's source and row, as far as it has them."""
    return {name: _text(sample[name]) for name in ("source", "row") if sample.get(name) is not None}


def _sampled_tokens(sample: Record) -> int:
    """Count as `completion_length` does: over all of an agent's branches, and without the tools' results."""
    return sum(
        sum(each["action_mask"]) if each.get("action_mask") else len(each.get("completion_ids", ()))
        for each in (sample, *agents_columns(sample).get("branches", ()))
    )


def agents_columns(sample: Record) -> Record:
    """Return the columns that only an agent's sample has. Elsewhere, a reward may log one of those names."""
    is_agents = "status" in sample and isinstance(sample.get("branches"), list)
    return {name: sample[name] for name in _AGENTS_COLUMNS & sample.keys()} if is_agents else {}


def _rollout(sample: Record) -> Record:
    prompt, agent = sample["prompt"], agents_columns(sample)
    branches, failure = agent.get("branches", ()), _AGENT_FAILURES.get(agent.get("status", "ok"))
    if isinstance(sample.get("messages"), list):
        turns = _played(_after(prompt, sample["messages"]), sample.get("tool_calls"))
    else:
        turns = _turns(sample["completion"], "completion")
    for place, branch in enumerate(branches, 1):
        turns.append(("branch", f"{place} of {len(branches)}: a further chat of this rollout"))
        turns += _turns(_after(prompt, branch["messages"]), "completion")
    if agent.get("error"):
        turns.append(("error", _text(agent["error"])))
    others = {name: value for name, value in sample.items() if name not in {*_OWN_PLACE, *agent}}
    own_metrics = others.pop("metrics") if isinstance(others.get("metrics"), dict) else {}
    return {
        "turns": turns,
        "facts": _facts(sample.get("rewards", {}) | own_metrics | others),
        **{name: finite(sample.get(name)) for name in ("reward", "advantage")},
        **({"failure": failure} if failure else {}),
    }


def _facts(values: Record) -> list[list[str]]:
    def written(value: Any) -> str:
        if not isinstance(value, list | dict):
            return number(value)
        rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.3g}"))
        return json.dumps(rounded, ensure_ascii=False)

    return [[_text(name), _text(written(value))] for name, value in values.items()]


def _after(prompt: Any, messages: list[Any]) -> list[Any]:
    """Return the messages after the prompt. An agent's chat need not begin with that, and is then whole."""
    return messages[len(prompt) :] if messages[: len(prompt)] == prompt else messages


def _played(messages: list[Record], tool_calls: list[Record] | None) -> list[Turn]:
    """Return a rollout's messages as turns, with what became of each call.

    `tool_calls` has the calls that rlk ran, in the order of the messages. It is None for an agent, which
    runs its tools itself.
    """
    ends_in_a_call = bool(messages and messages[-1].get("tool_calls"))
    if tool_calls is None:
        note = ("note", "The chat ends here, so the model read no result.")
        return [*_turns(messages, "completion"), *[note] * ends_in_a_call]
    records = (each for each in tool_calls if each["turn"])  # turn 0 is an environment's `reset`
    turns: list[Turn] = []
    for message in messages:
        own = list(_message_turns(message))
        if message.get("role") == "tool" and (record := next(records, None)):
            own = [(_result_role(record), text) for _, text in own]
        turns += own
    if unread := list(records):
        turns += [turn for each in unread for turn in _message_turns(_result_message(each))]
        turns.append(("note", "The model read no result here: sampling.max_new_tokens left no room."))
    elif ends_in_a_call:
        count = len(messages[-1]["tool_calls"])
        turns[-count:] = [("not run", text) for _, text in turns[-count:]]
        turns.append(("note", "Not run: this was the last turn that sampling.max_turns allows."))
    return turns


def _result_message(record: Record) -> Record:
    return {"role": _result_role(record), "content": record["result"]}


def _result_role(record: Record) -> str:
    failure = _CALL_FAILURES.get(record["status"])
    return _text(f"error from {record['name']}: {failure}" if failure else f"tool {record['name']}")


def _is_chat(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(each, dict) and "role" in each for each in content)


def _turns(content: Any, role: str) -> list[Turn]:
    """Return a chat as turns, or a text as one turn of `role`."""
    if not _is_chat(content):
        return [(role, _text(content))]
    return [turn for message in content for turn in _message_turns(message)]


def _message_turns(message: Record) -> Iterator[Turn]:
    """Yield a message's reasoning, its text and each of its calls as turns of their own."""
    said, calls = message.get("content") or "", message.get("tool_calls") or ()
    if isinstance(said, list):
        said = "".join(
            f"[{part.get('image')}]" if part.get("type") == "image" else str(part.get("text", ""))
            for part in said
        )
    if reasoning := message.get("reasoning_content") or message.get("thinking"):
        yield "reasoning", _text(reasoning)
    if said or not calls:
        yield _text(" ".join(filter(None, [message.get("role"), message.get("name")]))), _text(said)
    for function in (call.get("function", call) for call in calls):
        arguments = function.get("arguments")
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        yield "call", _text(f"{function.get('name')}({written})")


def _text(value: Any) -> str:
    text, half = str(value), MOST_CHARACTERS // 2
    if (cut := len(text) - MOST_CHARACTERS) > 0:
        text = f"{text[:half]}\n[{cut:,} characters left out]\n{text[-half:]}"
    return printable(text)
