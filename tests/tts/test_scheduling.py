"""The choice of the next step, and the load estimate."""

import pytest

from rubato_sdk.tts.load import CostModel
from rubato_sdk.tts.scheduling import StreamStatus, choose_step


def make_status(slack_seconds, queued_seconds, has_started=True):
    return StreamStatus(slack_seconds, queued_seconds, has_started, True, queued_seconds > 0)


@pytest.mark.parametrize(
    ("streams", "generation_seconds", "expected"),
    [
        ([(5, 0.5), (0.3, 0.5), (0.1, 0.5)], 0, (False, [2, 1])),
        ([(0.3, 0.5), (0.2, 0.5), (0.1, 0.5)], 0, (False, [2, 1])),
        ([(0.4, 0.5), (0, 0.2, False)], 0, (False, [1])),
        ([(5, 0.5), (5, 2), (0, 0.08, False)], 1, (True, [2, 0])),
        ([(0.1, 0.5), (0, 0, False)], 0, (True, [1, 0])),
        ([(0.1, 0.5), (0, 0, False)], 1, (False, [0])),
        ([(0.4, 0.5), (-2, 0, False)], 1, (False, [0])),
    ],
    ids=[
        "stream_far_ahead_waits",
        "batch_size_is_limited",
        "first_audio_runs_alone",
        "first_chunk_waits_for_enough_events",
        "generation_precedes_decoding",
        "slow_generation_yields_to_decoding",
        "stalled_new_stream_loses_priority",
    ],
)
def test_step_serves_the_earliest_deadlines(streams, generation_seconds, expected):
    statuses = [make_status(*fields) for fields in streams]
    assert choose_step(statuses, generation_seconds, max_decode_batch_size=2) == expected


def test_load_follows_a_slowdown_and_recovers_at_another_batch_size():
    cost = CostModel.calibrate(lambda stream_count: 0.1 + 0.05 * stream_count, capacity=32)
    assert cost.estimate_load([]) == 0
    assert cost.estimate_load([1] * 12) == pytest.approx(0.7)
    assert cost.estimate_load([4]) == pytest.approx(0.6)
    for _ in range(200):
        cost.record_step(10, audio_seconds=1.0, elapsed_seconds=3 * 0.06)
    assert cost.estimate_load([1] * 12) == pytest.approx(2.1, rel=0.01)
    for _ in range(2000):
        cost.record_step(1, audio_seconds=0.1, elapsed_seconds=0.015)
    assert cost.estimate_load([1] * 12) == pytest.approx(0.7, rel=0.01)


def test_one_stall_barely_changes_the_load():
    cost = CostModel(overhead=0.05, marginal=0.02)
    expected = cost.estimate_load([1] * 12)
    cost.record_step(1, audio_seconds=0.1, elapsed_seconds=0.8)
    assert cost.estimate_load([1] * 12) < 1.15 * expected
