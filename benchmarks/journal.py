"""What the journal costs in one step of rollouts with tools: CPU time and bytes. No model is needed.

Each rollout calls a tool that answers at once, and one Python reward scores the batch. The same step is
timed with a journal that keeps nothing, with one that records, and with one that is replayed.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

from trainer.data.rows import Row
from trainer.engine.distributed.ranks import Ranks
from trainer.engine.journal import Journal, Recording
from trainer.engine.method import Context
from trainer.runs import provenance
from trainer.runs.journal import JournalFolder
from trainer.testing.running import load
from trainer.text.rewards import Rewards
from trainer.text.rewards.batch import RewardBatch
from trainer.text.tools.env import Env
from trainer.text.tools.parsing import call_of
from trainer.text.tools.toolbox import Toolbox
from trainer.usercode import runner

CODE = '''
async def search(length: int) -> str:
    """Return a text.

    Args:
        length: Its length.
    """
    return ("lorem ipsum " * length)[:length]

def judge(completions):
    return [1 / (3 + n) for n in range(len(completions))]
'''
JOB = """
method: grpo
model: {name: a/model}
data: {train: prompts.txt}
train: {steps: 1}
tools: [mine.py:search]
rewards: [{type: python, function: "mine.py:judge"}]
"""


def seconds_a_step(journal, given):
    """Return the median CPU time of a step's calls, with that of the thread that writes."""
    job, ranks = load("job.yaml"), Ranks.alone(torch.device("cpu"))
    context = Context(ranks, torch.float32, steps=given.steps, journal=journal, replays=journal.replays)
    toolbox, rewards, times = Toolbox(job, context), Rewards(job.rewards, context), []
    journal.open(ranks, 0, "the benchmark")
    rows = [Row({"prompt": [{"role": "user", "content": "word " * 200}]}, "row")] * given.rollouts

    async def play(number):
        env = Env(toolbox, 60, context, number)
        await env.reset(rows[number], number)
        calls = [call_of("search", {"length": given.characters})]
        results = [(await env.step(calls, turn, turn))[0].result for turn in range(1, given.calls + 1)]
        return [{"role": "tool", "content": each} for each in results]

    async def play_all():
        return await asyncio.gather(*map(play, range(given.rollouts)))

    for step in range(1, given.steps + 1):
        began = time.process_time()
        journal.begin("train", step)
        batch = RewardBatch(rows, ["word " * 200] * len(rows), [list(range(1024))] * len(rows), step, 1)
        batch.messages = runner.run(play_all())
        rewards.score(batch)
        journal.finish(step)
        journal.wait()
        times.append(time.process_time() - began)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=256)
    parser.add_argument("--calls", type=int, default=4, help="of each rollout")
    parser.add_argument("--characters", type=int, default=500, help="of each result")
    parser.add_argument("--steps", type=int, default=9)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, text in (("mine.py", CODE), ("job.yaml", JOB), ("prompts.txt", "A prompt.\n")):
            Path(name).write_text(text)
        kept = JournalFolder(Path("journal"))
        without, recorded = (seconds_a_step(each, given) for each in (Journal(), Journal(kept.path)))
        replayed = seconds_a_step(Journal(Path("replay"), Recording(kept, kept.finished())), given)
        size = sum(file.stat().st_size for file in (kept.path / "train-000001").iterdir())
    print(f"{provenance.usable_cores()} cores of {provenance.processor()}")
    print(f"CPU seconds a step: {without:.3f} without, {recorded:.3f} recorded, {replayed:.3f} replayed")
    print(f"{size / 1000:.1f} kB a step")


if __name__ == "__main__":
    main()
