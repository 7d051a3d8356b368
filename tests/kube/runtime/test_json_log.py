import json
from datetime import datetime

from support.apiserver import eventually


def test_every_line_of_the_log_is_an_object(start_operator):
    operator = start_operator("--log-format=json")
    eventually(lambda: "Following" in operator.log.read_text(), "it to log")
    assert operator.terminate() == 0
    records = [json.loads(line) for line in operator.log.read_text().splitlines()]
    for record in records:
        assert datetime.fromisoformat(record["time"]).tzinfo
        assert {"level", "logger", "message"} < set(record)
