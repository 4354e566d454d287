"""Write the rows of the templates `tools` and `agent` into the current folder."""

import json
import random
from pathlib import Path

chance = random.Random(0)
WORDINGS = ["What is {} times {}?", "Multiply {} by {}.", "Work out {} x {}."]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


hard = [(a, b) for a in range(101, 1000) for b in range(12, 100) if a % 10 and b % 10]
rows = [
    {"prompt": chance.choice(WORDINGS).format(a, b), "references": str(a * b)}
    for a, b in chance.sample(hard, 320)
]
write("train.jsonl", rows[:256])
write("val.jsonl", rows[256:])

chats = []
for number in range(96):
    a, b = chance.randint(2, 999), chance.randint(2, 99)
    chat = [{"role": "user", "content": chance.choice(WORDINGS).format(a, b)}]
    if number % 3 == 0:
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
        chat.append({"role": "tool", "name": "multiply", "content": str(a * b)})
    chats.append({"messages": [*chat, {"role": "assistant", "content": str(a * b)}]})
write("transcripts.jsonl", chats)
