"""Where and how a job's pods run. None of this is part of a job's identity."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from trainer.spec.fields import Count, Natural, Positive, Section

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|API_?KEY|ACCESS_KEY)(_KEY)?$", re.IGNORECASE)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


# Kubernetes wants text where people write bare numbers: `NCCL_IB_DISABLE: 1`.
Text = Annotated[str, BeforeValidator(_as_text)]
Quantity = Annotated[Text, Field(pattern=r"^[0-9]+(\.[0-9]+)?(m|[kMGTP]|[KMGTP]i)?$")]
Manifest = dict[str, Any]


class VolumeSettings(Section):
    claim: str | None = None
    storage_class: str | None = None
    size: Quantity = "100Gi"
    access_mode: Literal["auto", "ReadWriteOnce", "ReadWriteMany"] = "auto"


class SecretKey(Section):
    name: str
    key: str = "token"


class ClusterSettings(Section):
    context: str | None = None
    namespace: str | None = None
    backend: Literal["auto", "pytorchjob", "job"] = "auto"
    image: str | None = None
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    image_pull_secrets: list[str] = Field(default_factory=list)
    gpus_per_node: Count = 8
    gpu_resource: str = "nvidia.com/gpu"
    procs_per_node: Count | None = None
    cpu: Quantity | None = None
    memory: Quantity | None = None
    shared_memory: Quantity = "8Gi"
    resources: dict[str, Quantity] = Field(default_factory=dict)
    volume: VolumeSettings = Field(default_factory=VolumeSettings)
    extra_volumes: list[Manifest] = Field(default_factory=list)
    extra_volume_mounts: list[Manifest] = Field(default_factory=list)
    node_selector: dict[str, Text] = Field(default_factory=dict)
    tolerations: list[Manifest] = Field(default_factory=list)
    affinity: Manifest = Field(default_factory=dict)
    priority_class: str | None = None
    service_account: str | None = None
    queue: str | None = None
    labels: dict[str, Text] = Field(default_factory=dict)
    annotations: dict[str, Text] = Field(default_factory=dict)
    env: dict[str, Text] = Field(default_factory=dict)
    secrets: dict[str, SecretKey] = Field(default_factory=dict)
    user: Natural | None = 1000
    time_limit_hours: Positive | None = None
    grace_seconds: Annotated[int, Field(ge=15)] = 120

    @field_validator("env")
    @classmethod
    def _holds_no_secret(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if _SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value):
                raise ValueError(
                    f"{name} looks like a secret, and would be written into the manifest; keep it in a "
                    f"Secret and name that: secrets: {{{name}: {{name: my-secret, key: token}}}}"
                )
        return env
