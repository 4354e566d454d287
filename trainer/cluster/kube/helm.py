"""Render the chart with the real Helm, and merge the setting `pod` into a spec as `kubectl patch` would."""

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
from trainer.spec import masking
from trainer.spec.cluster import ClusterSettings, Manifest

PLACEHOLDER_IMAGE = f"rlk:{__version__}"
SHARED_FROM_DEFAULT = (
    "the run claims ReadWriteMany from the default storage class, which on GKE, EKS and AKS cannot give it; "
    "set volume.storage_class or volume.claim"
)
_WORKLOAD = re.compile(f"^kind: ({'|'.join(backends.BY_KIND)})$", re.MULTILINE)
TRAINER = ("trainer", "pytorch", "node")  # on every back end, each of these names the trainer's container

# The lists whose entries are matched by a key. Any other list is replaced.
_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name"),
    "volumeMounts": "mountPath",
}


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


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """Return `base` with `patch` laid over it. Mappings merge, and null removes a key."""
    if isinstance(patch, dict):
        base = base if isinstance(base, dict) else {}
        merged = base | {key: merge(base.get(key), value, key) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    key = _MERGE_KEYS.get(field)
    if not (key and isinstance(patch, list) and all(isinstance(e, dict) and key in e for e in patch)):
        return patch
    entries = {entry[key]: entry for entry in base or ()}
    for entry in patch:
        # A variable or a volume has one source, so a new one takes the place of the old.
        entries[entry[key]] = merge(None if field in ("env", "volumes") else entries.get(entry[key]), entry)
    return list(entries.values())


def trainer_pod(spec: Manifest, patch: Manifest) -> Manifest:
    """Return the spec of a trainer's pod with the setting `pod` merged in."""
    name, containers = spec["containers"][0]["name"], patch.get("containers", [])
    patch = patch | {"containers": [each | {"name": name} for each in containers if each["name"] in TRAINER]}
    # As an init container that restarts, a sidecar ends with the trainer and cannot keep the pod alive.
    if sidecars := [each | {"restartPolicy": "Always"} for each in containers if each["name"] not in TRAINER]:
        patch["initContainers"] = [*patch.get("initContainers", ()), *sidecars]
    if patch.get("hostNetwork"):
        patch.setdefault("dnsPolicy", "ClusterFirstWithHostNet")  # or node 0's name would not resolve
    merged: Manifest = merge(spec, patch)
    env = merged["containers"][0]["env"]
    for entry in env:
        if isinstance(value := entry.get("value"), int | float):  # the API takes only text
            entry["value"] = str(value).lower()
    given = [entry for each in patch["containers"] for entry in each.get("env", ())]
    if secrets := [entry["name"] for entry in given if "secretKeyRef" in (entry.get("valueFrom") or ())]:
        env.append({"name": masking.NAMED, "value": ",".join(secrets)})
    sources = merged["containers"][0].get("envFrom", ())
    if copies := [each | {"prefix": masking.FROM_A_SECRET} for each in sources if "secretRef" in each]:
        merged["containers"][0]["envFrom"] = [*sources, *copies]
    return merged
