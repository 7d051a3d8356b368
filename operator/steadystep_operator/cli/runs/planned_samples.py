"""Works out a step's samples from an output folder alone."""

from steadystep.contract.data.orders import epoch_order, read_values
from steadystep.contract.data.streams import Pick, Planner, Position, ShardKey
from steadystep.contract.output import ORDER, RUN, RunInfo
from steadystep.contract.settings import DataOrder, Experiment
from steadystep.contract.steplog import StepRecord
from steadystep.contract.timeline import Timeline
from steadystep.store import Location
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.cli.runs.step_log import read_steps
from steadystep_operator.cli.runs.stored import read_stored

Sample = tuple[int, str]  # as the digest has it, and as a person reads it


def planned_samples(folder: Location, step: int) -> tuple[StepRecord, list[Sample]]:
    """With the step's line of the log."""
    epoch, start, last, position, shards = 0, 0, 0, None, _LoggedShards()
    for record in read_steps(folder, may_be_torn=True):
        epoch, start = record.epoch, start if record.epoch == epoch else 0
        shards.lengths.update((ShardKey(*key), length) for *key, length in record.shard_ends or ())
        if record.step == step:
            break
        start, last = start + record.samples, record.step
        if record.position:
            position, shards = record.position, _LoggedShards()
    else:
        raise UsageError(f"--step: the log in {folder} has no step {step}; its last is {last}")
    run = read_stored(folder / RUN, RunInfo)
    if run and (order := run.experiment.order) and order.sources:
        planner = Planner(
            run.experiment, Position.model_validate_json(position) if position else Position.first(order), shards
        )
        return record, [(pick.number, _describe(pick, order)) for pick in _picks(planner, step)]
    if run is None or run.experiment.samples is None:
        raise UsageError(f"{folder}: has no {RUN}, which holds the dataset's length and the seed")
    return record, [(index, str(index)) for index in _indexes(folder, run.experiment, record, start)]


def _indexes(folder: Location, experiment: Experiment, record: StepRecord, start: int) -> list[int]:
    assert experiment.samples is not None
    if not experiment.adaptive:  # or only the log knows how large the steps before were
        start = Timeline(experiment, experiment.samples).span(record.step).start
    positions = range(start, min(start + record.samples, experiment.samples))
    try:
        if experiment.order and experiment.order.digest:
            with (folder / ORDER).open("rb") as file:
                order = epoch_order(experiment, record.epoch, read_values(file))
        else:
            order = epoch_order(experiment, record.epoch)
        return [order[position] for position in positions]
    except (FileNotFoundError, IndexError, ValueError):
        raise UsageError(f"{folder}: its {ORDER}, which holds the weights or lengths, is missing or damaged") from None


def _picks(planner: Planner, step: int) -> list[Pick]:
    while planned := planner.next_step():
        if planner.position.steps >= step:
            return planned[1]
    return []


def _describe(pick: Pick, order: DataOrder) -> str:
    source = [pick.key.source] if order.kind == "Mix" else []
    shard = [pick.key.shard] if order.sources[pick.key.source].shards else []
    return " ".join(map(str, [*source, *shard, pick.offset]))


class _LoggedShards:
    """A shard whose end the log does not give had not ended."""

    def __init__(self) -> None:
        self.lengths: dict[ShardKey, int] = {}

    def count(self, key: ShardKey, most: int) -> int:
        return min(most, self.lengths.get(key, most))

    def take(self, pick: Pick) -> None:
        pass
