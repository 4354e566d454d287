"""Agents as their users write them, with the official SDKs. Their replies take random times to arrive."""

import asyncio
import json
import os
import random
import time

import anthropic
import httpx2
import openai
from transformers.utils import get_json_schema

STARTS = []  # a row for each time that an agent has run


def add(k: int) -> str:
    """Add to ten.

    Args:
        k: The number to add.
    """
    return " ".join(str(10 + k))


def roll(sides: int) -> str:
    """Roll a die that always shows its largest number.

    Args:
        sides: How many it has.
    """
    return str(sides)


def nope() -> str:
    """Do nothing."""
    return "0"


TOOLS = [add, roll, nope]
SCHEMAS = [get_json_schema(each) for each in TOOLS]
for each in SCHEMAS:
    each["function"].pop("return")
TLS = httpx2.create_ssl_context()  # one for all clients, since making it takes longer than a tiny rollout


def _delay():
    return random.SystemRandom().uniform(0, float(os.environ.get("DELAY_SECONDS", 0)))


def _question(row):
    STARTS.append(row)
    prompt = row["prompt"]
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _result(name, arguments):
    time.sleep(_delay())
    return globals()[name](**(json.loads(arguments) if isinstance(arguments, str) else arguments))


def _openai(base_url, api_key):
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=httpx2.Client(verify=TLS))


def completions(row, base_url, api_key):
    client, messages = _openai(base_url, api_key), _question(row)
    while True:
        asked = {"model": "any", "messages": messages, "tools": SCHEMAS}
        if os.environ.get("STREAM"):
            with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
                message = "".join(each.delta for each in stream if each.type == "content.delta")
                whole = stream.current_completion_snapshot
                assert whole.usage.completion_tokens and (whole.choices[0].message.content or "") == message
        else:
            whole = client.chat.completions.create(**asked)
        messages.append(message := whole.choices[0].message)
        if not message.tool_calls:
            return
        for call in reversed(message.tool_calls):  # as those of a pool may finish
            result = _result(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def responses(row, base_url, api_key):
    client, items, earlier = _openai(base_url, api_key), _question(row), {}
    tools = [{"type": "function", **each["function"]} for each in SCHEMAS]
    while True:
        if os.environ.get("STREAM"):
            with client.responses.stream(model="any", input=items, tools=tools, **earlier) as stream:
                whole = list(stream)[-1].response
            items, earlier = [], {"previous_response_id": whole.id}
        else:
            whole = client.responses.create(model="any", input=items, tools=tools)
            items += whole.output
        if not (calls := [each for each in whole.output if each.type == "function_call"]):
            return
        for call in calls:
            result = _result(call.name, call.arguments)
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


def messages(row, *, base_url, api_key):
    client = anthropic.Anthropic(base_url=base_url, api_key=api_key, http_client=httpx2.Client(verify=TLS))
    functions, chat = (each["function"] for each in SCHEMAS), _question(row)
    tools = [{**each, "input_schema": each["parameters"]} for each in functions]
    while True:
        asked = {"model": "any", "max_tokens": 1000, "messages": chat, "tools": tools}
        if os.environ.get("STREAM"):
            with client.messages.stream(**asked) as stream:
                whole = stream.get_final_message()
        else:
            whole = client.messages.create(**asked)
        if not (calls := [each for each in whole.content if each.type == "tool_use"]):
            return
        results = [
            {"type": "tool_result", "tool_use_id": each.id, "content": _result(each.name, each.input)}
            for each in calls
        ]
        chat += [{"role": "assistant", "content": whole.content}, {"role": "user", "content": results}]


async def team(row, base_url, api_key):
    """Two sub-agents and two follow-ups of one turn, all at once, and then a chat about their summary."""
    client = openai.AsyncOpenAI(
        base_url=base_url, api_key=api_key, http_client=httpx2.AsyncClient(verify=TLS)
    )
    drawn = []

    async def ask(chat, text):
        await asyncio.sleep(_delay())
        chat = [*chat, {"role": "user", "content": text}]
        whole = await client.chat.completions.create(model="any", messages=chat)
        drawn.append(whole.usage.completion_tokens)
        return [*chat, {"role": "assistant", "content": whole.choices[0].message.content}]

    async def sub_agent(task):
        return await ask(await ask([], task), "b")

    async with client:
        lead = await ask([], _question(row)[0]["content"])
        chats = await asyncio.gather(sub_agent("c c"), sub_agent("d d"), ask(lead, "e"), ask(lead, "f"))
        summary = " ".join(each[-1]["content"][:6] for each in chats)
        last = await ask([], f"g {summary}")
    return {"reward": sum(drawn) + last[-1]["content"].count("a") / 100, "answer": last[-1]["content"]}
