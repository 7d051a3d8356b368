import pytest

from steadystep.contract.goodput.adaptive_timeline import AdaptiveTimeline
from steadystep_operator.api.trainingjob import TrainingJob
from support.documents import job_document

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("samples", [50, 500, 50_000])
def test_forecasts_count_on_no_larger_batch_than_training_can_choose(samples):
    batch = {"globalSize": 100, "adaptive": {"maxGlobalSize": 4096}}
    spec = TrainingJob.model_validate(job_document(batch=batch, data={"samples": samples})).spec
    assert spec.batch_limits() == AdaptiveTimeline(spec.experiment(), samples).limits
