"""Reading a log. Fetching one takes a kubelet, so that is tested in e2e/."""

import pytest

from steadystep_operator.cli.cluster.log_lines import read_lines

pytestmark = pytest.mark.unit

LOG = [
    b"2030-01-01T12:00:00.000000002Z first\n",
    b"2030-01-01T13:00:00.1+01:00  10%\r100%\r\n",
    b"2030-01-01T12:00:00.100000000Z \n",
    b"2030-01-01T12:00:01Z not \xff UTF-8\n",
    b"failed to read the log file",
]


def test_times_are_compared_as_times_and_taken_off_the_text():
    lines = list(read_lines("pod", LOG, None))
    assert [line.text for line in lines] == ["first", "100%", "", "not \ufffd UTF-8", "failed to read the log file"]
    first, second, third, fourth, fifth = (line.moment for line in lines)
    assert first < second == third < fourth == fifth


def test_a_resumed_log_repeats_nothing():
    seen = list(read_lines("pod", LOG[:3], None))
    assert [*seen, *read_lines("pod", LOG, seen[-1].moment)] == list(read_lines("pod", LOG, None))
