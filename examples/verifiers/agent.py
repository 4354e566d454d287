"""Play a `verifiers` 0.4 environment as rlk's agent. Run this with the Python that has verifiers.

    python agent.py env.toml --rows 1000 > tasks.jsonl    writes the first tasks as rlk's rows
    python agent.py env.toml                              plays the row on standard input

`env.toml` has verifiers' own settings of the environment, such as `taskset.id`.
"""

import argparse
import asyncio
import json
import os
import sys
import tomllib
from itertools import islice
from pathlib import Path

# Left to itself, verifiers sends a judge's prompts to a hosted model, and downloads uv and a Python.
os.environ.setdefault("PRIME_INFERENCE_URL", "unset://name-a-server-for-the-judge")
os.environ.setdefault("UV_PYTHON_DOWNLOADS", "never")
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.loaders import default_harness_id, load_environment, load_harness, resolve_env_config


def load(file: Path):
    """Return the environment. Where the file does not say, its agents chat on this machine."""
    settings = tomllib.loads(file.read_text("utf-8-sig"))
    config, local = resolve_env_config(settings), []
    for role, agent in agent_config_fields(config).items():
        own = settings.setdefault(role, {})
        if agent.harness is None and default_harness_id(config.taskset.id) == "bash":
            own["harness"] = {"id": "null"}  # a chat with the task's own tools, and no shell
        if "runtime" not in own:
            own["runtime"] = {"type": "subprocess"}
            local.append(role)
    config = resolve_env_config(settings)
    for role in local:
        if load_harness(config.agent_harnesses()[role]).EXECUTES_CODE:
            sys.exit(f"{file}: the harness of `{role}` runs what the model writes; set {role}.runtime.type")
    return load_environment(config)


async def play(env, row: dict) -> dict:
    """Play one episode against rlk's endpoint, and return its reward and its answer."""
    kind = type(env.taskset).task_type()
    task = kind(kind.data_type().model_validate(row["task"]), env.config.taskset.task)
    client = EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with env.serving():
        episode = await env.run_episode(task, ModelContext("policy", client))
    if errors := [
        *episode.errors,
        *(each for trace in episode.traces if not trace.ok for each in trace.errors),
    ]:
        sys.exit(" ".join(str(errors[0].message).split()))
    rewards = [trace.reward for trace in episode.traces]
    return {"reward": sum(rewards) / len(rewards), "answer": episode.traces[-1].last_reply}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=Path)
    parser.add_argument("--rows", type=int, help="write so many tasks as rows, and play none")
    arguments = parser.parse_args()
    env = load(arguments.settings)
    if arguments.rows is None:
        result = asyncio.run(play(env, json.load(sys.stdin)))
        Path(os.environ["RLK_RESULT_FILE"]).write_text(json.dumps(result))
        return
    for task in islice(env.taskset, arguments.rows):
        prompt = task.data.prompt if isinstance(task.data.prompt, str) else None
        print(json.dumps({"prompt": prompt, "task": task.data.model_dump(mode="json")}))


if __name__ == "__main__":
    main()
