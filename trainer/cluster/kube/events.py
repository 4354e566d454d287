"""Read Kubernetes events, which outlive the objects that they are about by an hour."""

from datetime import datetime

from trainer.cluster.kube.api import Api
from trainer.spec.cluster import Manifest


def time_of(event: Manifest) -> float:
    """Return when an event last happened, in seconds since the epoch."""
    # Controllers that use the newer API for events leave lastTimestamp empty.
    repeated = (event.get("series") or {}).get("lastObservedTime")
    stamp = repeated or event.get("lastTimestamp") or event.get("eventTime")
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0


def newest_first(api: Api, fields: str) -> list[Manifest]:
    """List the events that match a field selector, or none if the login may not."""
    # Most times are whole seconds. Between equals the name decides, which ends in the nanosecond.
    found = api.find_if_allowed("Event", fields=fields) or []
    return sorted(found, key=lambda event: (time_of(event), event["metadata"]["name"]), reverse=True)


def about(api: Api, manifest: Manifest) -> list[Manifest]:
    """List an object's events, newest first."""
    return newest_first(api, f"involvedObject.uid={manifest['metadata']['uid']}")


def latest_trouble(api: Api, manifest: Manifest) -> str | None:
    """Return the message of an object's latest event, if that is a warning or explains a wait."""
    latest = next(iter(about(api, manifest)), None)
    if latest and (latest["type"] == "Warning" or latest["reason"] in ("Pulling", "FailedBinding")):
        return str(latest["message"])
    return None
