"""Finds the nodes on which a job's state keeps going wrong. Pure.

Only that job avoids them, since its own script may be the cause.
"""

from collections import Counter
from dataclasses import replace

from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.kube.objects.jobs import InternalStatus
from steadystep_operator.kube.policy.observation import PodGroup

_TIMES = 2  # counts stop here, so that a pod cannot force writes by counting on


def with_outvoted(internal: InternalStatus, group: PodGroup) -> InternalStatus:
    by_pod = {name: times for name, times in internal.outvoted_pods.items() if name in group.pods}
    by_node = Counter(internal.outvoted_nodes)
    for name, member in group.members.items():
        times, node = min(member.report.outvoted, _TIMES) if member.report else 0, group.pods[name].node
        if times > (counted := by_pod.get(name, 0)):
            by_pod[name], by_node[node] = times, min(by_node[node] + times - counted, _TIMES)
    return replace(internal, outvoted_pods=by_pod, outvoted_nodes=dict(by_node))


def faulty_nodes(internal: InternalStatus) -> frozenset[str]:
    return frozenset(node for node, times in internal.outvoted_nodes.items() if times >= _TIMES)


def faulty_node_problem(internal: InternalStatus) -> Problem | None:
    nodes = sorted(faulty_nodes(internal))
    if not nodes:
        return None
    where, them = (f"each of the nodes {', '.join(nodes)}", "them") if nodes[1:] else (f"node {nodes[0]}", "it")
    message = f"on {where}, a worker's state has differed from the majority's twice"
    return Problem(Reason.FAULTY_NODE, f"{message}; the job keeps off {them} whenever its minReplicas fit elsewhere")
