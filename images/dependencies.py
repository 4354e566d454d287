"""Print what the image installs: the dependencies, every extra for users, and the build backend."""

import tomllib
from pathlib import Path

settings = tomllib.loads(Path("pyproject.toml").read_text())
extras = settings["project"]["optional-dependencies"]
for_users = [name for extra, names in extras.items() if extra not in ("all", "dev") for name in names]
print(*settings["project"]["dependencies"], *for_users, *settings["build-system"]["requires"], sep="\n")
