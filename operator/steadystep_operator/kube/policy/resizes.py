"""Records a resize in a status. Pure."""

from steadystep_operator.api.status import MAX_RESIZES, JobStatus, ResizeRecord


def with_resize(status: JobStatus, resize: ResizeRecord) -> JobStatus:
    counts = {**status.resize_counts, resize.cause: status.resize_counts.get(resize.cause, 0) + 1}
    return status.model_copy(update={"resizes": [*status.resizes, resize][-MAX_RESIZES:], "resize_counts": counts})
