"""Dynamic Resource Allocation: the devices that nodes offer, their classes, and the claims that hold them. Pure."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from steadystep_operator.allocation.snapshot import Resources
from steadystep_operator.api.model import Json

DEVICES = ".deviceclass.resource.k8s.io/devices"  # after a class's name: what a ResourceQuota calls its devices

_TEXT = r"""["']([^"'\\]*)["']"""
_DRIVER = re.compile(rf"device\.driver\s*==\s*{_TEXT}")
_ATTRIBUTE = re.compile(rf"device\.attributes\[{_TEXT}\]\.(\w+)\s*==\s*{_TEXT}")


class DeviceId(NamedTuple):
    driver: str
    pool: str
    name: str


@dataclass(frozen=True)
class Device:
    id: DeviceId
    node: str
    facts: frozenset[tuple[str, str]]  # its driver, and its attributes that are text


@dataclass(frozen=True)
class ResourceSlice:
    pool: tuple[str, str]
    generation: int
    devices: tuple[Device, ...]  # those of one node


@dataclass(frozen=True)
class DeviceClass:
    name: str
    facts: frozenset[tuple[str, str]]  # that a device must have


@dataclass(frozen=True)
class ResourceClaim:
    pod: str | None  # the UID of the one that it was made for
    allocated: tuple[tuple[DeviceId, str], ...]  # each with the class that it was asked from


def read_slice(body: Json) -> ResourceSlice:
    spec, devices = body["spec"], []
    driver, pool = spec["driver"], spec["pool"]
    for device in spec.get("devices", ()):
        texts = ((name, value["string"]) for name, value in device.get("attributes", {}).items() if "string" in value)
        facts = {("driver", driver), *((name if "/" in name else f"{driver}/{name}", text) for name, text in texts)}
        if node := device.get("nodeName") or spec.get("nodeName"):
            devices.append(Device(DeviceId(driver, pool["name"], device["name"]), node, frozenset(facts)))
    return ResourceSlice((driver, pool["name"]), pool["generation"], tuple(devices))


def read_device_class(body: Json) -> DeviceClass:
    """Selectors are programs in CEL. What is not a plain equality is taken to hold, and left to the scheduler."""
    facts = set()
    for selector in body.get("spec", {}).get("selectors", ()):
        expression = selector.get("cel", {}).get("expression", "")
        for term in () if "||" in expression or "?" in expression else map(str.strip, expression.split("&&")):
            if found := _DRIVER.fullmatch(term):
                facts.add(("driver", found[1]))
            elif found := _ATTRIBUTE.fullmatch(term):
                facts.add((f"{found[1]}/{found[2]}", found[3]))
    return DeviceClass(body["metadata"]["name"], frozenset(facts))


def read_resource_claim(body: Json) -> ResourceClaim:
    owners = body["metadata"].get("ownerReferences", ())
    requests = body["spec"].get("devices", {}).get("requests", ())
    classes = {one["name"]: one.get("exactly", {}).get("deviceClassName", "") for one in requests}
    results = body.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
    return ResourceClaim(
        pod=next((one["uid"] for one in owners if one["kind"] == "Pod"), None),
        allocated=tuple(
            (DeviceId(one["driver"], one["pool"], one["device"]), classes.get(one["request"], ""))
            for one in results
            if not one.get("adminAccess")
        ),
    )


def devices_asked(claim_spec: Json) -> Counter[str]:
    """By class. A request for all of a node's devices, or for the first of several kinds, is left to the scheduler."""
    asked = Counter[str]()
    for request in claim_spec.get("devices", {}).get("requests", ()):
        if (exactly := request.get("exactly")) and exactly.get("allocationMode", "ExactCount") == "ExactCount":
            asked[exactly["deviceClassName"]] += exactly.get("count", 1)
    return asked


def as_resources(asked: dict[str, int]) -> Resources:
    return {name + DEVICES: 1000 * count for name, count in asked.items()}
