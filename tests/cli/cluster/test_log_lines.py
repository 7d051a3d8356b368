"""Reading a log. Fetching one takes a kubelet, so that is tested in e2e/."""

import pytest

from steadystep_operator.cli.cluster.log_lines import Line, after_given, has_time, read_lines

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


def test_a_kubelets_complaint_is_no_line_of_the_log():
    assert list(map(has_time, LOG)) == [True] * 4 + [False]


@pytest.mark.parametrize("shown", range(7))
def test_a_kept_log_goes_on_wherever_the_live_one_broke_off(shown):
    texts = ["early", "same", "same", "other", "same", "last"]
    seconds = [1, 7, 7, 7, 7, 9]
    kept = [Line((second, 0), "pod", text) for second, text in zip(seconds, texts, strict=True)]
    live = [Line((line.moment[0], 1000 + number), "pod", line.text) for number, line in enumerate(kept)][:shown]
    assert [line.text for line in (*live, *after_given(kept, live))] == texts


def test_a_resumed_log_repeats_nothing():
    seen = list(read_lines("pod", LOG[:3], None))
    assert [*seen, *read_lines("pod", LOG, seen[-1].moment)] == list(read_lines("pod", LOG, None))
