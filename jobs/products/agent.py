"""The agent of the template `agent`: an ordinary program for OpenAI's client, which knows nothing of rlk."""

import json

from openai import OpenAI

NUMBER = {"type": "integer"}
MULTIPLY = {
    "name": "multiply",
    "description": "Multiply two whole numbers.",
    "parameters": {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]},
}


def run(row: dict, base_url: str, api_key: str) -> float:
    """Answer a row's question, and return 1 if the answer is the right number and nothing else."""
    messages = [{"role": "user", "content": row["prompt"]}]
    tools = [{"type": "function", "function": MULTIPLY}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        while True:
            response = client.chat.completions.create(model="policy", messages=messages, tools=tools)
            reply = response.choices[0].message
            if not reply.tool_calls:
                return float(reply.content.strip() == row["references"])
            messages.append(reply)
            for call in reply.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result_of(call)})


def result_of(call) -> str:
    try:
        arguments = json.loads(call.function.arguments)
        return str(int(arguments["a"]) * int(arguments["b"]))
    except (KeyError, TypeError, ValueError) as error:  # a model writes the arguments
        return f"error: {error}"
