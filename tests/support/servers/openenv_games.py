"""Environments that are written with the real OpenEnv, which only `tools/openenv.sh` installs.

The arguments are the descriptor of a listening socket, the environment's name, and the most sessions.
"""

import random
import socket
import sys
import time

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    """Add to the total."""

    k: int


class Seen(Observation):
    text: str
    total: int


class Count(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, target=None):
        self.total, self.target = 0, target or random.Random(seed).randrange(10, 10**6)
        return Seen(text=f"Count to {self.target}.", total=0, metadata={"hidden": "answer"})

    def step(self, action):
        if action.k == 99:
            time.sleep(3)
        self.total += action.k
        done = self.total == self.target
        return Seen(text="Go on.", total=self.total, done=done, reward=1 if done else 0.25)


class Echo(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("echo")

        @tools.tool
        def echo(message: str) -> str:
            """Say it again."""
            return message * 2

        super().__init__(tools)

    def reset(self, **row):
        return Observation(metadata={"task": "Say a word."})

    def _step_impl(self, action, **options):
        raise ValueError("only tools")

    async def step_async(self, action, **options):
        observation = await super().step_async(action)
        observation.reward = 0.5
        return observation


GAMES = {"count": (Count, Move, Seen), "echo": (Echo, CallToolAction, CallToolObservation)}

if __name__ == "__main__":
    app = create_app(*GAMES[sys.argv[2]], max_concurrent_envs=int(sys.argv[3]))
    config = uvicorn.Config(app, log_level="critical", ws_ping_interval=0.2, ws_ping_timeout=1)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
