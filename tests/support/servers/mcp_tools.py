"""An MCP server that is written with the real library. As a script, it serves its standard streams."""

import os
import time
from typing import Literal

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel


class Place(BaseModel):
    title: str
    floor: int | None = None


def add(k: int) -> int:
    """Add one to a number."""
    return k + 1


def roll(sides: int) -> str:
    """Roll a loaded die."""
    return str(sides - 2)


def find(place: Place, unit: Literal["m", "ft"] = "m", tags: list[str] | None = None) -> list[str]:
    return [place.title, unit]


def refuse() -> str:
    raise ToolError("no such city")


def draw():
    return ["A dot:", Image(data=b"png", format="png")]


def variable(name: str) -> str:
    return os.environ.get(name, "unset")


def pid() -> int:
    return os.getpid()


def crash() -> str:
    os._exit(1)


async def block() -> str:
    time.sleep(1000)


def server_of(*tools):
    server = MCPServer("tests", log_level="CRITICAL")
    for tool in tools:
        server.add_tool(tool)
    return server


if __name__ == "__main__":
    server_of(add, roll, find, refuse, draw, variable, pid, crash, block).run()
