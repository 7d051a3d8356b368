"""What a PersistentVolumeClaim means for where pods can go. Pure."""

from dataclasses import dataclass

from steadystep_operator.allocation.snapshot import Terms
from steadystep_operator.api.model import Json
from steadystep_operator.kube.objects.resources import read_terms


@dataclass(frozen=True)
class VolumeClaim:
    name: str
    phase: str | None = None  # None: there is no such claim
    modes: frozenset[str] = frozenset()
    terms: Terms | None = None  # its volume's node affinity
    is_known: bool = False  # its volume has been read, and has no labels by which the scheduler would go

    @property
    def bound(self) -> bool:
        return self.phase == "Bound"

    @property
    def is_for_one_pod(self) -> bool:
        return "ReadWriteOncePod" in self.modes

    @property
    def is_for_one_node(self) -> bool:
        return bool(self.modes) and self.modes.isdisjoint(("ReadWriteMany", "ReadOnlyMany"))


def read_volume_claim(name: str, claim: Json | None, volume: Json | None) -> VolumeClaim:
    if claim is None:
        return VolumeClaim(name)
    status, spec = claim.get("status", {}), volume["spec"] if volume else {}
    terms = spec.get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms")
    labels = volume["metadata"].get("labels", {}) if volume else {}
    return VolumeClaim(
        name=name,
        phase=status.get("phase", "Pending"),
        modes=frozenset(spec.get("accessModes") or status.get("accessModes") or claim["spec"].get("accessModes", ())),
        terms=read_terms(terms) if terms else None,
        is_known=volume is not None and not any(key.endswith(("/zone", "/region")) for key in labels),
    )


def claim_names(spec: Json) -> tuple[str, ...]:
    sources = (volume.get("persistentVolumeClaim") for volume in spec.get("volumes") or ())
    return tuple(dict.fromkeys(str(source["claimName"]) for source in sources if source))
