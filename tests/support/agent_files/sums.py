"""A small taskset with a tool of its own, in the form of those that are published for verifiers."""

import verifiers.v1 as vf

__all__ = ["SumsTaskset"]


class Adder(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "sums"

    @vf.tool
    def add(self, a: int, b: int) -> int:
        """Add two whole numbers."""
        return a + b


class SumData(vf.TaskData):
    total: int


class SumConfig(vf.TaskConfig):
    tools: vf.ToolsetConfig = vf.ToolsetConfig()


class SumTask(vf.Task[SumData, vf.State, SumConfig]):
    @classmethod
    def toolsets(cls, config: SumConfig) -> list[vf.Toolset]:
        return [Adder(config.tools)]

    @vf.reward(weight=1.0)
    async def is_right(self, trace: vf.Trace) -> float:
        return float(str(self.data.total) in trace.last_reply)


class SumsConfig(vf.TasksetConfig):
    task: SumConfig = SumConfig()


class SumsTaskset(vf.Taskset[SumTask, SumsConfig]):
    def load(self) -> list[SumTask]:
        pairs = ((1000 + 37 * n, 500 + 91 * n) for n in range(100))
        return [
            SumTask(SumData(prompt=f"What is {a} + {b}?", total=a + b), self.config.task) for a, b in pairs
        ]


if __name__ == "__main__":
    Adder.run()
