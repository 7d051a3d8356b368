"""Rules across the fields of a spec: in CEL for the API server and in Python for job files, with one message."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from steadystep.contract.schedule import known_warmup_steps
from steadystep.contract.settings import MAX_REPLICAS, SettingError
from steadystep.contract.timeline import known_total_steps
from steadystep.contract.uris import FOLDER_URI, FORM
from steadystep_operator.api.names import LABEL_VALUE
from steadystep_operator.api.spec import TrainingJobSpec


@dataclass(frozen=True)
class Rule:
    """What must hold of a spec, said once for the API server and once for Python."""

    field: str  # below spec
    message: str
    cel: str  # `self` is the spec
    holds: Callable[[TrainingJobSpec], bool]


def _immutable(field: str, only_if: str = "", why: str = "; to change it, create another job") -> Rule:
    """It can be neither changed, added nor removed. Only the API server sees an old value, so Python has no check."""
    new, old = f"self.{field}", f"oldSelf.{field}"
    unchanged = f"has({new}) == has({old}) && (!has({new}) || {new} == {old})"
    cel = f"!({only_if}) || {unchanged}" if only_if else unchanged
    return Rule(field, f"{field} is immutable{why}", cel, lambda _: True)


_BELOW_MINIMUM = "minReplicas must not be above replicas, unless replicas is 0"
_MAX_MICRO_BATCHES = 2**20  # a plan lists each one, and the operator makes plans for everyone
_ESCAPING_PATH = r"^/|(^|/)[.][.](/|$)|[\x00-\x1f\x7f]"
_PRODUCTS = "self.batch.maxMicroSizeByProduct"
_FULL = "has(self.sharding) && self.sharding == 'Full'"

_LENGTH_UNKNOWN = "!has(self.duration.steps) && !(has(self.duration.epochs) && has(self.data.samples))"
_TOTAL_STEPS = (
    "(has(self.duration.steps) ? self.duration.steps : self.duration.epochs * "
    "((self.data.samples + (self.batch.dropLast ? 0 : self.batch.globalSize - 1)) / self.batch.globalSize))"
)
_WARMUP_STEPS = "(has(self.learningRate.warmupSteps) ? self.learningRate.warmupSteps : 0)"


def _within_run(spec: TrainingJobSpec, steps: int) -> bool:
    total = known_total_steps(spec.experiment())
    return total is None or steps <= total


# In order: the Python form of a rule may rely on those above it.
RULES = (
    Rule(
        "minReplicas",
        _BELOW_MINIMUM,
        "!has(self.replicas) || self.replicas == 0 || self.replicas >= self.minReplicas",
        lambda spec: spec.replicas == 0 or spec.replicas >= spec.min_replicas,
    ),
    Rule(
        "duration",
        "set exactly one of epochs and steps",
        "has(self.duration.epochs) != has(self.duration.steps)",
        lambda spec: (spec.duration.epochs is None) != (spec.duration.steps is None),
    ),
    Rule(
        "batch.maxMicroSize",
        "maxMicroSize is required under Bitwise, where it fixes how a step is cut",
        "self.reproducibility != 'Bitwise' || has(self.batch.maxMicroSize)",
        lambda spec: spec.reproducibility != "Bitwise" or spec.batch.max_micro_size is not None,
    ),
    Rule(
        "batch.maxMicroSize",
        f"maxMicroSize would cut a step into more than {_MAX_MICRO_BATCHES} micro-batches",
        f"!has(self.batch.maxMicroSize) || self.batch.globalSize <= self.batch.maxMicroSize * {_MAX_MICRO_BATCHES}",
        lambda spec: not (size := spec.batch.max_micro_size) or spec.batch.global_size <= size * _MAX_MICRO_BATCHES,
    ),
    Rule(
        "batch.maxMicroSizeByProduct",
        "each product must be the value of a label, such as NVIDIA-A100-SXM4-80GB",
        f"!has({_PRODUCTS}) || {_PRODUCTS}.all(product, product.matches(r'^{LABEL_VALUE}$'))",
        lambda spec: all(re.fullmatch(LABEL_VALUE, product) for product in spec.batch.max_micro_size_by_product or {}),
    ),
    Rule(
        "batch.maxMicroSizeByProduct",
        f"a product's limit would cut a step into over {_MAX_MICRO_BATCHES} micro-batches",
        f"!has({_PRODUCTS}) || "
        f"{_PRODUCTS}.all(product, self.batch.globalSize <= {_PRODUCTS}[product] * {_MAX_MICRO_BATCHES})",
        lambda spec: all(
            spec.batch.global_size <= size * _MAX_MICRO_BATCHES
            for size in (spec.batch.max_micro_size_by_product or {}).values()
        ),
    ),
    Rule(
        "batch.adaptive.maxGlobalSize",
        "maxGlobalSize must not be below globalSize",
        "!has(self.batch.adaptive) || self.batch.adaptive.maxGlobalSize >= self.batch.globalSize",
        lambda spec: not spec.batch.adaptive or spec.batch.adaptive.max_global_size >= spec.batch.global_size,
    ),
    Rule(
        "batch.adaptive",
        "an adaptive batch goes with neither Bitwise nor Recreate",
        "!has(self.batch.adaptive) || (self.reproducibility != 'Bitwise' && self.resizeStrategy != 'Recreate')",
        lambda spec: not spec.batch.adaptive or (spec.reproducibility != "Bitwise" and not spec.recreates),
    ),
    Rule(
        "sharding",
        "sharding Full needs the resizeStrategy Relaunch, since FSDP2 cannot change its size in place",
        f"!({_FULL}) || self.resizeStrategy == 'Relaunch'",
        lambda spec: spec.sharding != "Full" or spec.resize_strategy == "Relaunch",
    ),
    Rule(
        "sharding",
        "sharding Full does not go with Bitwise, since FSDP2's sums depend on the size",
        f"!({_FULL}) || self.reproducibility != 'Bitwise'",
        lambda spec: spec.sharding != "Full" or spec.reproducibility != "Bitwise",
    ),
    Rule(
        "sharding",
        "sharding Full does not go with batch.adaptive, since it does not measure the noise scale",
        f"!({_FULL}) || !has(self.batch.adaptive)",
        lambda spec: spec.sharding != "Full" or spec.batch.adaptive is None,
    ),
    Rule(
        "sharding",
        "sharding Full does not go with batch.maxMicroSizeByProduct, since all workers compute in step",
        f"!({_FULL}) || !has({_PRODUCTS})",
        lambda spec: spec.sharding != "Full" or spec.batch.max_micro_size_by_product is None,
    ),
    Rule(
        "sharding",
        "sharding Optimizer does not go with Recreate, which replaces every holder at a resize",
        "!has(self.sharding) || self.sharding != 'Optimizer' || self.resizeStrategy != 'Recreate'",
        lambda spec: spec.sharding != "Optimizer" or not spec.recreates,
    ),
    Rule(
        "batch.dropLast",
        "dropLast would drop every sample, as data.samples is below globalSize",
        "!self.batch.dropLast || !has(self.data.samples) || self.data.samples >= self.batch.globalSize",
        lambda spec: (
            not spec.batch.drop_last or spec.data.samples is None or spec.data.samples >= spec.batch.global_size
        ),
    ),
    Rule(
        "data.samples",
        "data.samples is required with epochs under Recreate, where the script is told the run's length",
        f"self.resizeStrategy != 'Recreate' || !({_LENGTH_UNKNOWN})",
        lambda spec: not spec.recreates or known_total_steps(spec.experiment()) is not None,
    ),
    Rule(
        "batch.globalSize",
        "under Recreate, globalSize must be a multiple of gpusPerReplica",
        "self.resizeStrategy != 'Recreate' || self.gpusPerReplica == 0 || "
        "self.batch.globalSize % self.gpusPerReplica == 0",
        lambda spec: not spec.recreates or spec.batch.global_size % spec.workers_per_replica == 0,
    ),
    Rule(
        "deviceClassName",
        "deviceClassName needs a gpusPerReplica from 1 to 32",
        "!has(self.deviceClassName) || (self.gpusPerReplica > 0 && self.gpusPerReplica <= 32)",
        lambda spec: not spec.device_class_name or 0 < spec.gpus_per_replica <= 32,
    ),
    Rule(
        "checkpoint.path",
        "path must be relative to the claim, without '..' or control characters",
        f"!has(self.checkpoint.path) || !self.checkpoint.path.matches(r'{_ESCAPING_PATH}')",
        lambda spec: not re.search(_ESCAPING_PATH, spec.checkpoint.path or ""),
    ),
    Rule(
        "checkpoint.uri",
        f"uri must be {FORM}, without '..' or control characters",
        f"!has(self.checkpoint.uri) || self.checkpoint.uri.matches(r'^{FOLDER_URI}$')",
        lambda spec: spec.checkpoint.uri is None or bool(re.fullmatch(FOLDER_URI, spec.checkpoint.uri)),
    ),
    Rule(
        "checkpoint.uri",
        "uri is the whole output folder, so it goes with neither claimName nor path",
        "!has(self.checkpoint.uri) || !(has(self.checkpoint.claimName) || has(self.checkpoint.path))",
        lambda spec: not (spec.checkpoint.uri and (spec.checkpoint.claim_name or spec.checkpoint.path)),
    ),
    Rule(
        "checkpoint.uri",
        "uri does not go with Recreate, where the script saves its own checkpoints; use claimName",
        "!has(self.checkpoint.uri) || self.resizeStrategy != 'Recreate'",
        lambda spec: not (spec.checkpoint.uri and spec.recreates),
    ),
    Rule(
        "startFrom.path",
        f"a path that is a URI must be {FORM}",
        "!has(self.startFrom) || !self.startFrom.path.contains('://') || "
        f"self.startFrom.path.matches(r'^{FOLDER_URI}$')",
        lambda spec: not (own := spec.start_from) or "://" not in own.path or bool(re.fullmatch(FOLDER_URI, own.path)),
    ),
    Rule(
        "startFrom",
        "startFrom does not go with Recreate, where the script loads its own checkpoints",
        "!has(self.startFrom) || self.resizeStrategy != 'Recreate'",
        lambda spec: not (spec.start_from and spec.recreates),
    ),
    Rule(
        "startFrom.skipSteps",
        "each of skipSteps must come after step",
        "!has(self.startFrom) || !has(self.startFrom.step) || !has(self.startFrom.skipSteps) || "
        "self.startFrom.skipSteps.all(skipped, skipped > self.startFrom.step)",
        lambda spec: not (own := spec.start_from) or all(one > (own.step or 0) for one in own.skip_steps or ()),
    ),
    Rule(
        "startFrom.step",
        "step must come before the run's last, or no step is left to make; duration counts the source's steps too",
        f"!has(self.startFrom) || !has(self.startFrom.step) || {_LENGTH_UNKNOWN} || "
        f"self.startFrom.step < {_TOTAL_STEPS}",
        lambda spec: not (own := spec.start_from) or _within_run(spec, (own.step or 0) + 1),
    ),
    Rule(
        "startFrom.skipSteps",
        "none of skipSteps may come after the run's last step",
        f"!has(self.startFrom) || !has(self.startFrom.skipSteps) || {_LENGTH_UNKNOWN} || "
        f"self.startFrom.skipSteps.all(skipped, skipped <= {_TOTAL_STEPS})",
        lambda spec: not (own := spec.start_from) or _within_run(spec, max(own.skip_steps or (), default=0)),
    ),
    Rule(
        "learningRate.warmupFraction",
        "set at most one of warmupSteps and warmupFraction",
        "!has(self.learningRate) || !has(self.learningRate.warmupSteps) || !has(self.learningRate.warmupFraction)",
        lambda spec: not (rate := spec.learning_rate) or rate.warmup_steps is None or rate.warmup_fraction is None,
    ),
    Rule(
        "learningRate.decaySteps",
        "decaySteps is required with the schedule WarmupStableDecay, and goes with no other",
        "!has(self.learningRate) || "
        "has(self.learningRate.decaySteps) == (self.learningRate.schedule == 'WarmupStableDecay')",
        lambda spec: (
            not (rate := spec.learning_rate) or (rate.decay_steps is not None) == (rate.schedule == "WarmupStableDecay")
        ),
    ),
    Rule(
        "learningRate.warmupSteps",
        "the warm-up must not be longer than the run",
        f"!has(self.learningRate) || {_LENGTH_UNKNOWN} || {_WARMUP_STEPS} <= {_TOTAL_STEPS}",
        lambda spec: not (rate := spec.learning_rate) or _within_run(spec, rate.warmup_steps or 0),
    ),
    Rule(
        "learningRate.decaySteps",
        "the warm-up and the decay together must not be longer than the run",
        f"!has(self.learningRate) || !has(self.learningRate.decaySteps) || {_LENGTH_UNKNOWN} || "
        f"{_WARMUP_STEPS} + self.learningRate.decaySteps <= {_TOTAL_STEPS}",
        lambda spec: (
            not (rate := spec.learning_rate) or _within_run(spec, (rate.warmup_steps or 0) + (rate.decay_steps or 0))
        ),
    ),
)

IMMUTABLE = (
    *map(_immutable, ("gpusPerReplica", "deviceClassName", "batch.globalSize", "batch.dropLast", "batch.adaptive")),
    _immutable(
        "batch.maxMicroSize", "oldSelf.reproducibility == 'Bitwise'", " under Bitwise, where it fixes how a step is cut"
    ),
    *map(_immutable, ("data", "learningRate", "reproducibility", "resizeStrategy", "sharding", "verification")),
    *map(_immutable, ("checkpoint.claimName", "checkpoint.uri", "checkpoint.path", "startFrom")),
)


def checked(spec: TrainingJobSpec) -> TrainingJobSpec:
    if broken := next((rule for rule in RULES if not rule.holds(spec)), None):
        raise SettingError(f"spec.{broken.field}", broken.message)
    # What is left needs the contract's exact arithmetic, which CEL does not have.
    experiment = spec.experiment()
    known_warmup_steps(experiment.learning_rate, known_total_steps(experiment))
    return spec


def check_replicas(spec: TrainingJobSpec, replicas: int) -> None:
    """Raises SettingError for a size that `kubectl scale` would be refused."""
    if not 0 <= replicas <= MAX_REPLICAS:
        raise SettingError("spec.replicas", f"should be between 0 and {MAX_REPLICAS}, not {replicas}")
    if 0 < replicas < spec.min_replicas:
        sizes = f"replicas {replicas}, minReplicas {spec.min_replicas}"
        raise SettingError("spec.minReplicas", f"{_BELOW_MINIMUM} ({sizes})")
