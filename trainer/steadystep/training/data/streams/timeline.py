"""The steps of a stream or a mixture, each laid out when its turn has come."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from steadystep.contract.data.streams import POSITION_EVERY, Pick, Planner, Position, ShardKey
from steadystep.contract.settings import MAX_STEPS, Experiment
from steadystep.contract.timeline import StepSpan, Timeline, known_total_steps
from steadystep.training.base.errors import Refusal
from steadystep.training.comm.group import Group
from steadystep.training.data.streams.buffers import Buffers
from steadystep.training.data.streams.codec import decode, encode
from steadystep.training.data.streams.identity import file_marks
from steadystep.training.data.streams.pool import ReaderPool
from steadystep.training.data.streams.reading import ShardReader
from steadystep.training.data.streams.sources import Source

STREAM_LENGTH = "Count the run in steps, or give the samples in an epoch as spec.data.samples"
_PROBED_SAMPLES = 32
_SHARDS_AHEAD = 4

Warn = Callable[[str, str], None]


class Layout(NamedTuple):
    """One step, as the main worker sends it. With no samples, the job's epochs are over."""

    step: int
    epoch: int
    samples: list[tuple[int, int, int, int, bytes | None]]  # a ShardKey, an offset, and unless map-style the sample
    ends: list[tuple[int, int, int, int]]
    state: dict[str, Any]  # what changes once the step is made


class StreamTimeline(Timeline):
    """Its state is the position after the last step. Any worker can read on from there."""

    def __init__(self, experiment: Experiment, sources: Sequence[Source], processes: int) -> None:
        assert experiment.order is not None
        total = known_total_steps(experiment)
        _check(experiment, total)
        self.samples, self.batch = _PROBED_SAMPLES, experiment.global_batch_size
        self.base_steps = self.steps_per_epoch = total or MAX_STEPS  # a framework takes the run for one epoch
        self.is_open_ended, self._experiment, self.sources = total is None, experiment, sources
        has_shards = any(source.shards is not None for source in sources)
        self.pool = ReaderPool(ShardReader(sources, experiment.seed), processes * has_shards)
        self._buffers = Buffers(sources, self.pool, lambda key: self._changed.append((key.source, key.shard)))
        self._changed: list[tuple[int, int]] = []
        self._planner: Planner | None = None
        self._state: dict[str, Any] = {"position": Position.first(experiment.order).model_dump_json()}
        self._state |= {"samples": 0, "checks": [], "files": []}
        self._layout = Layout(0, 1, [], [], {})
        self._shared_in: Group | None = None

    def span(self, step: int) -> StepSpan:
        """Of a step that is not laid out, only what is likely."""
        return StepSpan(self._layout.epoch, 0, len(self._layout.samples) if step == self._layout.step else self.batch)

    def samples_after(self, steps: int) -> int:
        """Known only for the last step that was made."""
        return int(self._state["samples"])

    def is_shared(self, step: int, group: Group) -> bool:
        return self._layout.step == step and self._shared_in is group

    def share(self, step: int, group: Group, warn: Warn) -> None:
        """Collective. Raises GroupBroken."""
        if group.rank == 0 and self._layout.step != step:
            self._layout = self._lay_out(step, warn)
        if group.size > 1:
            own = memoryview(bytearray(encode(tuple(self._layout)))) if group.rank == 0 else None
            sent = group.broadcast_bytes(own, 0)
            self._layout = self._layout if own else Layout(*decode(sent))
        self._shared_in = group
        if not self._layout.samples:
            self.base_steps, self.is_open_ended = step - 1, False

    def picks(self, offsets: range) -> list[tuple[Pick, bytes | None]]:
        samples = self._layout.samples[offsets.start : offsets.stop]
        return [(Pick(ShardKey(*key), offset), data) for *key, offset, data in samples]

    def commit(self) -> dict[str, Any]:
        """Returns what the step's line in the log has beside the usual."""
        layout, order = self._layout, self._experiment.order
        self._state |= layout.state
        sources = [source for source, *_ in layout.samples]
        return {
            "sources": tuple(map(sources.count, range(len(self.sources)))) if order and order.kind == "Mix" else None,
            "shard_ends": tuple(layout.ends) or None,
            "position": self._state["position"] if layout.step % POSITION_EVERY == 0 else None,
        }

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = dict(state)

    def _lay_out(self, step: int, warn: Warn) -> Layout:
        buffers, changes = self._buffers, dict[str, Any]()
        if self._planner is None or self._planner.position.steps != step - 1:
            buffers.start_over({ShardKey(*key): (end, checksum) for *key, end, checksum in self._state["checks"]})
            self._planner = Planner(self._experiment, Position.model_validate_json(self._state["position"]), buffers)
            changes["files"] = self._look_at_files()
            self._read_ahead(self._planner)
        buffers.taken, buffers.ends = {}, []
        try:
            epoch, picks = self._planner.next_step() or (self._layout.epoch, [])
        finally:
            self._tell(step, warn)
        self._read_ahead(self._planner)
        position = self._planner.position
        changes |= {"position": position.model_dump_json(), "samples": position.samples}
        changes["checks"] = [[*key, *check] for key, check in buffers.checks.items()]
        samples = [(*pick.key, pick.offset, buffers.taken.get(pick)) for pick in picks]
        return Layout(step, epoch, samples, buffers.ends, changes)

    def _read_ahead(self, planner: Planner) -> None:
        used = (number for number, source in enumerate(self.sources) if source.shape.weight and source.shards)
        ahead = _SHARDS_AHEAD if self.pool.size else 0
        # A dataset that is one object cannot be in two epochs at once.
        self._buffers.keep(
            shard for one in used for shard in planner.open_shards(one, ahead * (not self.sources[one].cannot_be_split))
        )

    def _look_at_files(self) -> list[list[int]]:
        marks = file_marks(self.sources)
        for source, (before, now) in enumerate(zip(self._state["files"], marks, strict=False)):
            pairs = enumerate(zip(before, now, strict=False))
            self._changed += [(source, shard) for shard, (old, new) in pairs if old and old != new]
        return marks

    def _tell(self, step: int, warn: Warn) -> None:
        if changed := list(dict.fromkeys(self._changed)):
            names = ", ".join(self.sources[source].name_of(shard) for source, shard in changed[:3])
            more = f", and {len(changed) - 3} more" if changed[3:] else ""
            warn(
                "ShardChanged",
                f"The stream has changed since step {step - 1}: {names}{more}. Unless you meant that, the run is "
                "no longer the same experiment. A shard must give the same samples each time it is read in one epoch.",
            )
            self._changed.clear()
        for source in self.sources if step == 1 else ():
            if source.cannot_be_split:
                warn(
                    "StreamNotSplit",
                    f"The {type(source.dataset).__name__} cannot be split into shards. So one process reads all of it, "
                    "and after a resume or the loss of the main worker reads the epoch again up to its place. "
                    "steadystep.data.Stream has neither cost.",
                )


def _check(experiment: Experiment, total: int | None) -> None:
    rate = experiment.learning_rate
    if experiment.adaptive:
        raise Refusal("spec.batch.adaptive: an adaptive batch needs a map-style dataset, not a stream or a Mix.")
    if total is None and experiment.order and experiment.order.kind == "Mix":
        raise Refusal(f"spec.duration.epochs: a Mix has no epochs, since each source has its own. {STREAM_LENGTH}.")
    if total is None and rate and (rate.schedule != "Constant" or rate.warmup_fraction):
        raise Refusal(f"spec.learningRate: it needs the run's length, and a stream's is not known. {STREAM_LENGTH}.")
