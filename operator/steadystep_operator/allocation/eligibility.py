"""Whether a node is out of the question for a job's pods. One that is not may still be refused by the scheduler."""

import re

from steadystep_operator.allocation.snapshot import Constraints, Node, Requirement, Taint, Terms, Toleration


def exclusion(node: Node, constraints: Constraints) -> str | None:
    """Why the node is out of the question, in words that follow a count of nodes."""
    if not node.ready:
        return "not ready"
    if node.cordoned:
        return "cordoned"
    if not all(_holds(requirement, node) for requirement in constraints.required):
        return "not matching the node selector"
    if constraints.terms is not None and not _matches(constraints.terms, node):
        return "not matching the node affinity"
    if not all(_matches(terms, node) for terms in constraints.volumes):
        return "where its volume cannot be mounted"
    for taint in node.taints:
        if taint.effect != "PreferNoSchedule" and not any(_tolerates(one, taint) for one in constraints.tolerations):
            return f"with the untolerated taint {taint.key}"
    if node.name in constraints.avoided:
        return "where a pod has just failed to run"
    if node.name in constraints.faulty:
        return "that this job has found faulty"
    return None


def _matches(terms: Terms, node: Node) -> bool:
    return any(term and all(_holds(requirement, node) for requirement in term) for term in terms)


def _holds(requirement: Requirement, node: Node) -> bool:
    value = node.name if requirement.on_name else node.labels.get(requirement.key)
    match requirement.operator, requirement.values:
        case "In", values:
            return value in values
        case "NotIn", values:
            return value not in values
        case "Exists", _:
            return value is not None
        case "DoesNotExist", _:
            return value is None
        case (("Gt" | "Lt") as operator, (bound,)) if value and _is_integer(value) and _is_integer(bound):
            return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)
    return False


def _is_integer(text: str) -> bool:
    return re.fullmatch(r"[-+]?[0-9]{1,19}", text) is not None


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
    )
