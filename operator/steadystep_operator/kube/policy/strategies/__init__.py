"""All that depends on spec.resizeStrategy: how a job's pods are made, followed and replaced."""

from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.kube.policy.strategies.base import Strategy
from steadystep_operator.kube.policy.strategies.elastic import Elastic
from steadystep_operator.kube.policy.strategies.recreate import Recreate


def strategy_of(spec: TrainingJobSpec) -> Strategy:
    return Recreate() if spec.recreates else Elastic()
