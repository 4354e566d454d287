"""Render the chart with the real Helm."""

import json
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from trainer import __version__, assets
from trainer.cluster import backends
from trainer.errors import InputError
from trainer.spec.cluster import ClusterSettings, Manifest

PLACEHOLDER_IMAGE = f"rlk:{__version__}"
SHARED_FROM_DEFAULT = (
    "the run claims ReadWriteMany from the default storage class, which on GKE, EKS and AKS cannot give it; "
    "set volume.storage_class or volume.claim"
)
_WORKLOAD = re.compile(f"^kind: ({'|'.join(backends.BY_KIND)})$", re.MULTILINE)


def find() -> str:
    """Return the path of the helm program, or raise `InputError` if it is not installed."""
    helm = shutil.which("helm") or shutil.which("helm", path=Path(assets.ROOT, ".tools", "bin"))
    if helm is None:
        raise InputError(
            "helm is not on PATH. Install Helm 3 or 4 (https://helm.sh); in a checkout, `make install` does."
        )
    return helm


def as_json(value: Any) -> str:
    """Return JSON text that a YAML reader takes for the same value, in which a string stays a string."""
    # Mostly unescaped, as Helm's reader rejects surrogate pairs.
    text = json.dumps(value, ensure_ascii=False, indent=2)
    return "".join(c if c.isprintable() or c == "\n" or ord(c) > 0xFFFF else f"\\u{ord(c):04x}" for c in text)


def render(name: str, values: Mapping[str, Any]) -> str:
    """Render the chart for the release `name`, and return the YAML, with the workload last."""
    command = [find(), "template", name, str(assets.CHART), "--values", "-"]
    done = subprocess.run(command, input=as_json(values), capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise InputError(f"helm could not render the chart: {done.stderr.strip()}")
    documents = re.split(r"^(?=---$)", done.stdout.rstrip("\n") + "\n", flags=re.MULTILINE)
    return "".join(sorted(documents, key=lambda text: bool(_WORKLOAD.search(text))))


def manifests(name: str, values: Mapping[str, Any]) -> list[Manifest]:
    """Render the chart for the release `name`, and return its objects as dictionaries."""
    return [manifest for manifest in yaml.safe_load_all(render(name, values)) if manifest]


def placement_values(settings: ClusterSettings) -> dict[str, Any]:
    """Return the chart's values that the trainer's pods and the volume pod have in common."""
    volume = settings.volume
    return {
        "image": settings.image or PLACEHOLDER_IMAGE,
        "imagePullPolicy": settings.image_pull_policy or "",
        "imagePullSecrets": settings.image_pull_secrets,
        "volume": {
            "claim": volume.claim or "",
            "storageClass": volume.storage_class or "",
            "accessMode": volume.access_mode,
            "fsGroup": "auto" if volume.fs_group is None else volume.fs_group,
        },
        "nodeSelector": settings.node_selector,
        "tolerations": settings.tolerations,
        "affinity": settings.affinity,
        "serviceAccount": settings.service_account or "",
        "labels": settings.labels,
        "user": settings.user or 0,
    }
