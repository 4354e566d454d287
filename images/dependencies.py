"""Print what the image installs: the dependencies, the extras in the argument, and the build backend.

With `--vllm` it prints what goes into vLLM's own environment, which is nothing unless that extra is wanted.
"""

import sys
import tomllib
from pathlib import Path

VLLM = "vllm==0.36.0"

settings = tomllib.loads(Path("pyproject.toml").read_text())
extras = settings["project"]["optional-dependencies"] | {"vllm": []}
for_users = [extra for extra in extras if extra not in ("all", "dev")]
wanted = for_users if sys.argv[1:2] in ([], ["all"]) else list(filter(None, sys.argv[1].split(",")))
if unknown := set(wanted) - set(for_users):
    sys.exit(f"there is no extra {', '.join(sorted(unknown))}; choose from {', '.join(for_users)}, or all")
if "--vllm" in sys.argv:
    print(VLLM if "vllm" in wanted else "", end="")
else:
    chosen = [name for extra in wanted for name in extras[extra]]
    print(*settings["project"]["dependencies"], *chosen, *settings["build-system"]["requires"], sep="\n")
