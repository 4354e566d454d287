"""Merge the setting `pod` into a pod's spec, much as `kubectl patch` does."""

from typing import Any

from trainer.spec import masking
from trainer.spec.cluster import Manifest

TRAINER = ("trainer", "pytorch", "node")  # on every back end, each of these names the trainer's container

# The lists whose entries are matched by a key. Any other list is replaced.
_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name"),
    "volumeMounts": "mountPath",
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
