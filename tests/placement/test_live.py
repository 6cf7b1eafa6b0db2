"""`LivePlanner`, on random costs."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rubato_sdk.codecs.mimi_warp.placement import CANDIDATE_DURATIONS
from rubato_sdk.placement import live
from rubato_sdk.placement.features import EventCosts
from rubato_sdk.placement.live import LivePlanner, compute_min_window_frame_count
from rubato_sdk.spec import MIMI, MIMI_WARP


def make_costs(rng, spec, frame_count, budget_weight, duration_exponent=0):
    candidates = (8, *CANDIDATE_DURATIONS) if spec is MIMI_WARP else range(2, 65)
    durations = np.array([duration for duration in candidates if duration <= frame_count])
    costs = rng.random((len(durations), frame_count)) * durations[:, None] ** float(
        duration_exponent
    )
    return EventCosts(
        durations=durations.tolist(),
        events=torch.from_numpy(costs),
        transitions=torch.from_numpy(rng.random(frame_count) * costs.mean()),
        budget_weight=budget_weight,
    )


@settings(max_examples=50)
@given(
    spec=st.sampled_from([MIMI, MIMI_WARP]),
    event_rate=st.sampled_from([3, 3.125, 6.25, 10, 12.499]) | st.floats(3, 12.49),
    extra_seconds=st.sampled_from([0, 0, 0.04, 0.6, 1, 4]),
    budget_weight=st.sampled_from([0, 0.5]),
    duration_exponent=st.sampled_from([-4, 0, 4]),  # favors the fewest or the most events
)
def test_budget_can_be_met_wherever_the_stream_ends(
    spec, event_rate, extra_seconds, budget_weight, duration_exponent
):
    rng = np.random.default_rng(0)
    window = compute_min_window_frame_count(spec, event_rate) + round(extra_seconds * spec.grid)
    planner = LivePlanner(spec, event_rate, window)
    native_duration = spec.native_duration
    for frame_count in range(native_duration, window + 5 * spec.grid, native_duration):
        if frame_count == planner.horizon_frame_index:
            pending_count = frame_count - planner.frame_count
            costs = make_costs(rng, spec, pending_count, budget_weight, duration_exponent)
            planner.commit(planner.choose_durations(costs))
        budget = max(1, round(event_rate / spec.grid * frame_count))
        event_count = budget - planner.event_count
        pending_count = frame_count - planner.frame_count
        assert 0 < event_count * native_duration <= pending_count < window
        assert pending_count <= event_count * spec.max_duration


def enumerate_plans(durations, frame_count):
    yield ()
    for duration in durations:
        if duration <= frame_count:
            for rest in enumerate_plans(durations, frame_count - duration):
                yield (duration, *rest)


@pytest.mark.parametrize("seed", range(10))
def test_first_event_is_that_of_an_exhaustive_search(seed, monkeypatch):
    monkeypatch.setattr(live, "_TARGET_SURPLUS_SECONDS", 0)
    costs = make_costs(np.random.default_rng(seed), MIMI, 16, 0.3)
    table = costs.events.numpy()
    scale = table[2, :13].mean()  # the events of 4 frames

    def compute_total(plan):
        starts = np.cumsum(plan) - plan
        total = table[np.subtract(plan, 2), starts].sum()
        for start, (previous, duration) in zip(starts, pairwise((2, *plan)), strict=True):
            total += float(costs.transitions[start]) * ((previous > 2) != (duration > 2))
        return total / scale + 0.3 * (0.4 * sum(plan) - len(plan)) ** 2

    # 16 frames have 6 events, and the other 5 need 10 frames.
    plans = [
        plan for plan in enumerate_plans(costs.durations, 16) if sum(plan) > 14 and plan[0] <= 6
    ]
    durations = LivePlanner(MIMI, 10, 16).choose_durations(costs)
    assert tuple(durations) == min(plans, key=compute_total)[: len(durations)]
