import pytest

from steadystep.store import locate
from steadystep.store.missing import why_no_checkpoint
from support.command_line import steadystep


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_place_with_no_checkpoint_says_what_may_have_been_meant(tmp_path, s3, in_bucket):
    for name in ("cr-1234/checkpoints/step-00000020/state.pt", "copy/model.pt", "young/run.json"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("1")
    root = locate(s3.new_uri()) if in_bucket else tmp_path
    if in_bucket:
        s3.upload(tmp_path, str(root))

    for name, ending in {
        "cr": "cr does not exist; did you mean cr-1234?",
        "zzz": "zzz does not exist",
        "cr-1234/checkpoints/step-00000020": f"name the run's folder, {root}/cr-1234, and the step 20",
        "cr-1234/checkpoints": f"name the run's folder, {root}/cr-1234",
        "copy": "fetched with --checkpoints",
        "young": "young holds no checkpoint",
    }.items():
        assert why_no_checkpoint(root / name).endswith(ending)


def test_a_missing_bucket_is_told_from_a_missing_run(s3):
    for place, words in (("s3://absent/a", "no such bucket"), (s3.new_uri(), "has no steps.jsonl")):
        for outcome in (steadystep("compare", place, place), steadystep("samples", place, "--step=1")):
            assert (outcome.code, words in outcome.err) == (2, True), outcome.err
