"""Writes the final model, and prepares the mark that the run is complete."""

from steadystep.contract.output import (
    COMPLETED,
    MODEL,
    UNFINISHED,
    Completion,
)
from steadystep.store import Location, create_file, list_checkpoints
from steadystep.training.state.snapshot import weights_sha256
from steadystep.training.state.training_state import TrainingState
from steadystep.training.storage.checkpoints import (
    read_weights,
)
from steadystep.training.storage.tensor_files import save_tensors
from steadystep.training.storage.writers.fencing import Writer


def write_model(
    writer: Writer, folder: Location, state: TrainingState, sharding: str | None
) -> tuple[tuple[str, str], ...]:
    """Once the last checkpoint is saved. Returns the renames that make the run complete."""
    unfinished = list_checkpoints(folder, unfinished=True)
    weights = (
        read_weights((unfinished | list_checkpoints(folder))[state.step]) if sharding == "Full" else state.weights()
    )
    with writer.creating(MODEL) as file:
        save_tensors(weights, file)
    completion = Completion(step=state.step, weights_sha256=weights_sha256(weights))
    with create_file(writer.staging / COMPLETED) as file:
        file.write(completion.model_dump_json(indent=2).encode())
    renames = [
        *((path / UNFINISHED, writer.staging / UNFINISHED) for path in unfinished.values()),
        (writer.staging / COMPLETED, folder / COMPLETED),
    ]
    return tuple((str(source), str(destination)) for source, destination in renames)
