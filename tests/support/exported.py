"""The names of the operator's metrics."""

from steadystep_operator.kube.capacity.allocation_loop import GpuTotals
from steadystep_operator.kube.runtime.metrics import Metrics


def exported_metrics() -> dict[str, str]:
    """Each with its type. A counter's name has its suffix, and a histogram's has none."""
    metrics = Metrics(lambda: (), lambda: GpuTotals(0, 0, 0), lambda: 0, lambda: True)
    families = [family for family in metrics.registry.collect() if family.name.startswith("steadystep_")]
    return {family.name + ("_total" if family.type == "counter" else ""): family.type for family in families}
