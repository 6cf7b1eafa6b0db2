"""Continuous batching of the event LM."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.support import assert_close
from helpers.training import needs_espeak

from rubato_sdk import Events
from rubato_sdk.errors import TruncationError
from rubato_sdk.lm.duration_constraints import DurationLimits
from rubato_sdk.training.tts.data import collate_examples
from rubato_sdk.tts.backend import Segment
from rubato_sdk.tts.event_batch import Phrase, PreparedSegment
from rubato_sdk.tts.event_step import CODE_TEMPERATURE, TIMING_TEMPERATURE

pytestmark = needs_espeak


def generate_alone(backend, prepared):
    batch = backend.create_batch(1)
    batch.add_segment(0, prepared)
    updates = batch.run_step([0])
    while not updates[-1].is_last:
        updates += batch.run_step([0])
    return updates


@pytest.mark.parametrize("event_count", [6, 140])  # the second makes the KV cache grow
def test_cached_steps_match_teacher_forced_logits(voice, event_count):
    model = voice.backend.model
    text_ids = [3 + index % 7 for index in range(event_count + 1)]
    limits = DurationLimits(5 * event_count // 2, event_count, max_duration=9, reserved_duration=2)
    prepared = PreparedSegment([Phrase(text_ids, limits)], 0, list(range(len(text_ids) + 1)))
    step_logits = []
    with voice.backend._step.head.register_forward_hook(
        lambda *arguments: step_logits.append(arguments[-1].clone())
    ):
        updates = generate_alone(voice.backend, prepared)
    events = Events.join(update.events for update in updates)
    advances = np.diff([0, *(update.text_offset for update in updates)])
    targets = torch.tensor(np.column_stack([events.durations - 1, events.codes, advances]))
    logits = []
    with (
        model.head.register_forward_hook(lambda *arguments: logits.append(arguments[-1])),
        torch.no_grad(),
    ):
        model(collate_examples([torch.tensor(text_ids)], [targets], torch.tensor([True])))
    position_count = model.depth + 2
    assert len(logits) == position_count
    for token_position, expected in enumerate(logits):
        actual = torch.cat(step_logits[token_position::position_count])
        is_code = 1 <= token_position <= model.depth
        temperature = CODE_TEMPERATURE if is_code else TIMING_TEMPERATURE
        assert_close(temperature * actual.numpy(), expected.numpy())


def test_segments_that_join_pause_and_leave_match_their_solo_results(voice):
    backend = voice.backend
    segments = [Segment(text=f"Text {7 * seed}. Text 2", seed=seed) for seed in range(7)]
    segments[2] = replace(segments[2], frame_count=50, event_count=20)
    prepared = list(map(backend.prepare_segment, segments))
    generator = np.random.default_rng(0)
    batch = backend.create_batch(4)
    outputs = {}
    active_keys = set()
    while active_keys or len(outputs) < len(segments):
        if len(outputs) < len(segments) and len(active_keys) < 4 and generator.random() < 0.3:
            key = len(outputs)
            batch.add_segment(key, prepared[key])
            outputs[key] = []
            active_keys.add(key)
        if 0 in active_keys and len(outputs[0]) == 3:
            batch.remove_segment(0)
            active_keys.remove(0)
        if keys := [key for key in active_keys if generator.random() < 0.7]:
            for update in batch.run_step(keys):
                outputs[update.key].append(update.events)
                if update.is_last:
                    active_keys.remove(update.key)
    for key in range(1, len(segments)):
        assert outputs[key] == [update.events for update in generate_alone(backend, prepared[key])]


def test_phrase_that_reaches_its_limit_reports_truncation(voice):
    limits = DurationLimits(frame_count=4, event_count=0, max_duration=9, reserved_duration=1)
    updates = generate_alone(voice.backend, PreparedSegment([Phrase([3] * 90, limits)], 0, None))
    assert isinstance(updates[-1].error, TruncationError)
    assert sum(update.events.frames for update in updates) == 4
