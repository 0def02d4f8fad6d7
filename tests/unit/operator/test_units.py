import re

import pytest

from epd_operator.api.units import parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1Gi", 1 << 30),
        ("1.5Ki", 1536),
        ("1G", 10**9),
        ("1e9", 10**9),
        ("1E", 10**18),
        ("1E3", 1000),
        (7, 7),
        (2e3, 2000),
    ],
)
def test_sizes_are_kubernetes_quantities(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1m30s", 90), ("500ms", 0.5), ("1.5h", 5400), (2, 2), ("2", 2), (0.007, 0.007), ("1ns", 0.001)],
)
def test_durations_are_seconds_rounded_up_to_a_millisecond(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize(
    "value", [0, -1, "0", "-1", "", "1 ", "1\n", True, [], float("inf"), float("nan"), 10**400, "1" * 5000]
)
def test_only_positive_finite_amounts_pass(parse, value):
    with pytest.raises(ValueError, match=r"must be|not a Kubernetes quantity"):
        parse(value)


@pytest.mark.parametrize(
    ("text", "hint"), [("1GB", "1Gi or 1G?"), ("2 GiB", "2Gi?"), ("64K", "64Ki or 64k?"), ("512m", "512Mi or 512M?")]
)
def test_a_near_miss_gets_a_suggestion(text, hint):
    with pytest.raises(ValueError, match=re.escape(f"did you mean {hint}")):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "hint"), [("5min", "5m"), ("30 Seconds", "30s"), ("1m 30s", "1m30s"), ("2d", "48h"), ("10 msec", "10ms")]
)
def test_a_duration_in_words_gets_a_suggestion(text, hint):
    with pytest.raises(ValueError, match=f"did you mean {hint}[?]"):
        parse_duration(text)
