"""Recorded loads: what is read of them, and what is said of a bad one."""

import io
import json

import pytest

from epd_simulator.cluster import Cluster, Layout
from epd_simulator.hardware import Hardware
from epd_simulator.planning.load import Recorded
from epd_simulator.router import Policy
from epd_simulator.traces import Row, TraceError, read_timings, read_trace, sessions_of
from rig.qwen3_vl import QWEN3_VL_8B

HEADER = "seconds,text_tokens,image_tokens,output_tokens\n"
CLEAN = HEADER + "0.5,10,20 30,7\n9,4,,1\n"
ROWS = [Row(0.5, 60, 7, [20, 30]), Row(9, 4, 1, [])]
MOONCAKE = '{"timestamp": %d, "input_length": 600, "output_length": 3, "hash_ids": [0, %d]}\n'


def read(content, reader=read_trace):
    return reader(io.BufferedReader(io.BytesIO(content if isinstance(content, bytes) else content.encode())))


def logged(second, status=200, output=5, prefix=""):
    tokens = {"prompt": 900, "cached": 512, "items": [300], "output": output}
    line = {"time": f"1970-01-01T00:00:{second:02}Z", "message": "request", "status": status, "seconds": 1}
    return f"{prefix}{json.dumps(line | {'tokens': tokens})}\n"


def cached(rows, count):
    outcomes = Cluster(Hardware(QWEN3_VL_8B), Layout(0, 0, 1), Policy()).run(sessions_of(rows, count))
    return [outcome.cached for outcome in outcomes]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        f"\n{CLEAN}\n,,,\n",
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("0.5", "0,5"),
        '"Output_Tokens","seconds","text_tokens","image_tokens"\n"1","9.0","4.0","0"\n"7","5e-1","10","20 30"\n',
        ",seconds,text_tokens,image_tokens,output_tokens,who\n0,0.5,10,20 30,7,Zoë\n1,9,4,,1,\n".encode("cp1252"),
    ],
    ids=range(11),
)
def test_ordinary_saved_forms_of_a_csv_read_alike(saved):
    assert read(saved) == read(CLEAN) == ROWS


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("", 0, "is empty"),
        (HEADER, 0, "two different times"),
        (HEADER + "1,1,,1\n1,2,,2\n", 0, "two different times"),
        ("seconds,prompt,output_tokens\n", 1, "column text_tokens"),
        ("seconds,text_tokens,images,output_tokens\n", 1, "image_tokens"),
        (CLEAN + "\n3,many,,1\n", 5, "text_tokens is 'many'"),
        (CLEAN + "3,1,2 -4,1\n", 4, "image_tokens is '-4'"),
        (CLEAN + "nan,1,,1\n", 4, "seconds is 'nan'"),
        (CLEAN + "3,1,1\n", 4, "has 3 cells"),
        (CLEAN.replace(",", ";") + "3;1.000;;1\n", 4, "text_tokens is '1.000'"),
        (MOONCAKE % (0, 1) + '{"timestamp": 5}\n', 2, "input_length"),
        (logged(1) + logged(2)[:-9], 2, "router's log"),
        (logged(1, 401) + logged(2, 401), 0, "no request that was served"),
    ],
)
def test_a_bad_row_is_named_by_its_line(content, line, cause):
    with pytest.raises(TraceError, match=cause) as caught:
        read(content)
    assert caught.value.line == line


def test_a_mooncake_trace_shares_its_blocks_and_its_repeats_do_not():
    rows = read(MOONCAKE % (0, 1) + MOONCAKE % (9000, 2))
    assert ([row.seconds for row in rows], cached(rows, 4)) == ([0, 9], [0, 512, 0, 512])
    assert [session.start for session in sessions_of(rows, 4)] == [0, 1, 2, 3]


def test_a_log_gives_arrivals_cached_tokens_and_refused_requests_whatever_else_it_has():
    others = '{"message":"decode pod a joined"}\nTraceback (most recent call last):\n' + logged(3, status=400)
    rows = read(logged(9, output=8, prefix="[pod/a/router] ") + others + logged(5, 429, output=0) + logged(7, output=4))
    assert [(row.seconds, row.prompt, row.output) for row in rows] == [(4, 900, 6), (6, 900, 4), (8, 900, 8)]
    assert (cached(rows, 3), sessions_of(rows, 3)[0].requests[0].prompt.tokens) == ([0, 512, 512], 900)
    with pytest.raises(TraceError, match="no timings"):
        read(logged(1), read_timings)


def test_a_long_trace_is_planned_for_its_busiest_minutes():
    quiet, busy = [Row(time, 100, 10) for time in range(0, 7200, 2)], [Row(3000 + n / 10, 900, 10) for n in range(3000)]
    load = Recorded.at_the_peak(sorted(quiet + busy), scale=2)
    assert load.rate == pytest.approx(2 * 10.5, rel=0.01)
    assert sum(row.prompt == 900 for row in load.rows) > 0.9 * len(load.rows)


def test_the_quiet_hours_around_a_short_peak_do_not_squeeze_it():
    quiet, busy = (
        [Row(time, 100, 10) for time in range(0, 86_400, 96)],
        [Row(5000 + n / 4, 900, 10) for n in range(1200)],
    )
    starts = [session.start for session in Recorded.at_the_peak(sorted(quiet + busy)).sessions(2000)]
    assert min(later - earlier for earlier, later in zip(starts, starts[100:], strict=False)) > 90


def test_requests_with_one_rounded_time_are_spread_over_it():
    load = Recorded.at_the_peak([Row(second, 10, 10) for second in (0, 1) for _ in range(1000)])
    assert load.rate == pytest.approx(1000)
    assert [session.start for session in load.sessions(3)] == pytest.approx([0, 1, 2])
