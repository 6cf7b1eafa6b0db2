"""`LanguageModelBackend`, on flat and stacked models with seeded weights."""

import msgspec
import numpy as np
import pytest
import torch
from helpers.small_lm import generate_events
from helpers.stacked_lm import join_updates, make_speech_model, run_segments
from helpers.support import make_random_events

from rubato_sdk.errors import InputError, ModelError, PoolFullError, TruncationError
from rubato_sdk.lm.sampling import SamplingSettings
from rubato_sdk.tts import Voice
from rubato_sdk.tts.backend import Segment, VoicePrompt
from rubato_sdk.tts.lm_backend import LanguageModelBackend

each_layout = pytest.mark.parametrize("layout", ["flat", "stacked"])
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
OTHER_ARCHITECTURES = {
    "cohere": {},
    "deepseek_v3": {"num_key_value_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 8},
    "falcon": {"alibi": True},
    "gemma3_text": {"sliding_window": 4, "head_dim": 8},
    "gemma4_text": {"sliding_window": 4, "head_dim": 8, "vocab_size_per_layer_input": 258},
    "gpt_neox": {},
    "gpt_oss": {"sliding_window": 4, "head_dim": 8} | EXPERTS,
    "gpt2": {},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "llama4_text": {"attention_chunk_size": 4, "head_dim": 8, "intermediate_size_mlp": 32},
    "mixtral": EXPERTS,
    "olmo2": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 8, "init_std": 0.3},
    "phi": {},
    "phi3": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "qwen3_5_text": {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]},
    "smollm3": {},
}


def set_end_logit(model, vocabulary, logit):
    """Add `logit` to the end marker's, and favor the shortest duration."""
    if hasattr(model, "depth_transformer"):
        model.depth_transformer.head.duration.bias.data[:2] = torch.tensor([logit, 30])
    else:
        model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.config.vocab_size))
        model.lm_head.bias.data[vocabulary.end_id :][:2] = torch.tensor([logit, 30])


@each_layout
@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("mimi", {}),
        ("mimi-fixed", {"model_type": "gemma2", "head_dim": 8, "final_logit_softcapping": 3.0}),
        ("mimi", {"model_type": "mamba", "state_size": 4}),
        *(
            pytest.param(
                "mimi", {"model_type": name} | options, marks=pytest.mark.acceptance, id=name
            )
            for name, options in OTHER_ARCHITECTURES.items()
        ),
    ],
)
def test_loaded_backend_matches_greedy_generate(layout, codec, options, tmp_path):
    model, prompter = make_speech_model(layout, codec, **options)
    model.save_pretrained(tmp_path)
    prompter.text_tokenizer.save_pretrained(tmp_path)
    prompter.format = msgspec.structs.replace(prompter.format, kinds=("tts",))  # no length prefix
    expected = generate_events(model, prompter, ["Hello."], {"do_sample": False}, seconds=0.8)[0]
    greedy = SamplingSettings(temperature=1, top_k=1)
    live_backend = LanguageModelBackend(model, prompter, greedy)
    segment = Segment(text="Hello.", frame_count=expected.frames, event_count=len(expected))
    assert run_segments(live_backend, [segment]) == [(expected, None)]
    loaded_backend = LanguageModelBackend.from_pretrained(tmp_path, device="cpu", sampling=greedy)
    loaded_backend.prepare_segment = live_backend.prepare_segment
    longer_segment = Segment(text="A longer text.", frame_count=8, event_count=4)
    assert run_segments(loaded_backend, [longer_segment, segment])[1] == (expected, None)


@each_layout
def test_segments_that_join_pause_and_leave_equal_their_solo_results(layout):
    backend = LanguageModelBackend(*make_speech_model(layout))
    segments = [
        Segment(text="word " * index, seed=index, frame_count=9 + 4 * index, event_count=3 + index)
        for index in range(6)
    ]
    rng = np.random.default_rng(0)
    batch = backend.create_batch(7)
    batch.add_segment("cancelled", backend.prepare_segment(segments[5]))
    batch.run_step(["cancelled"])
    updates = [[] for _ in segments]
    for step in range(40):
        if step < len(segments):
            batch.add_segment(step, backend.prepare_segment(segments[step]))
        batch.remove_segment("cancelled")
        for update in batch.run_step(rng.permutation(6)[:4].tolist()):
            updates[update.key].append(update)
    for segment, segment_updates in zip(segments, updates, strict=True):
        events = join_updates(segment_updates)
        assert (events.frames, len(events)) == (segment.frame_count, segment.event_count)
        assert [update.is_last for update in segment_updates].index(True) == len(events) - 1
        assert run_segments(backend, [segment]) == [(events, None)]


@each_layout
def test_end_marker_ends_a_segment_after_its_first_event(layout):
    model, prompter = make_speech_model(layout)
    set_end_logit(model, prompter.vocabulary, 99)
    segments = [Segment(text="Hi."), Segment(text="Hi.", frame_count=10, event_count=4)]
    results = run_segments(LanguageModelBackend(model, prompter), segments)
    assert [(len(events), error) for events, error in results] == [(1, None), (4, None)]


@each_layout
@pytest.mark.parametrize(("context", "message"), [(30, r"context \(30\)"), (999, "no end marker")])
def test_limit_is_reported_as_truncation(layout, context, message):
    model, prompter = make_speech_model(layout, max_position_embeddings=context)
    set_end_logit(model, prompter.vocabulary, -99)
    [(events, error)] = run_segments(LanguageModelBackend(model, prompter), [Segment(text="Hi.")])
    with pytest.raises(TruncationError, match=message):
        raise error
    if context == 30:  # 5 ids of the prompt, and the end marker
        assert len(events) == (24 if layout == "stacked" else 8)


@each_layout
def test_non_finite_logits_fail_only_their_segment(layout):
    model, prompter = make_speech_model(layout)
    embeddings = getattr(model, "backbone", model).get_input_embeddings()
    embeddings.weight.data[prompter.encode_texts(["x"])[0]] = torch.nan
    segments = [Segment(text=text, frame_count=10, event_count=4) for text in "xy"]
    failed, succeeded = run_segments(LanguageModelBackend(model, prompter), segments)
    assert failed[0] is None
    assert isinstance(failed[1], ModelError)
    assert (len(succeeded[0]), succeeded[1]) == (4, None)


@pytest.mark.parametrize(
    ("kinds", "prompt_seconds", "context", "event_count", "has_transcript"),
    [
        (("tts",), 0, 999, 0, False),
        (("tts",), 1, 999, 10, False),
        (("tts", "voice_transcript"), 1, 999, 30, True),
        (("tts", "voice_transcript"), 1, 80, 10, False),
    ],
)
def test_previous_segment_is_prompted_as_in_training(
    kinds, prompt_seconds, context, event_count, has_transcript
):
    model, prompter = make_speech_model("flat", "mimi", max_position_embeddings=context)
    vocabulary = prompter.vocabulary
    prompter.format = msgspec.structs.replace(
        prompter.format, kinds=kinds, prompt_seconds=prompt_seconds
    )
    previous = VoicePrompt(make_random_events(vocabulary.codec, 30, depth=2), "Z")
    backend = LanguageModelBackend(model, prompter)
    ids = backend.prepare_segment(Segment(text="Hi.", previous=previous)).prompt_ids
    assert vocabulary.to_events(ids[vocabulary.is_event_id(ids)]) == previous.events[:event_count]
    assert (prompter.encode_texts(["Z"])[0][0] in ids) == has_transcript


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame_count": 50, "event_count": 20}, r"speech length \(61\) exceeds .* \(40\)"),
        ({"text": "a" * 38}, r"prompt length \(40\)"),
        ({"frame_count": 3, "event_count": 4}, "frame_count of 4 events"),
        ({"frame_count": 3}, "event_count must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_prepare_segment_rejects_infeasible_segments(options, message):
    backend = LanguageModelBackend(*make_speech_model("flat", max_position_embeddings=40))
    with pytest.raises(InputError, match=message):
        backend.prepare_segment(Segment(**{"text": "Hi."} | options))


def test_batch_enforces_its_capacity():
    backend = LanguageModelBackend(*make_speech_model("flat"))
    prepared = backend.prepare_segment(Segment(text="Hi."))
    batch = backend.create_batch(1)
    batch.add_segment("first", prepared)
    with pytest.raises(PoolFullError):
        batch.add_segment("second", prepared)
    batch.remove_segment("first")
    batch.add_segment("second", prepared)
    assert [update.key for update in batch.run_step(["first", "second"])] == ["second"]


@each_layout
@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_voice_speaks_a_saved_model_for_exact_seconds(layout, dtype, tiny_mimi, tmp_path):
    model, prompter = make_speech_model(layout, tiny_mimi)
    model.save_pretrained(tmp_path)
    prompter.text_tokenizer.save_pretrained(tmp_path)
    prompter.vocabulary.save(tmp_path)
    voice = Voice.from_pretrained(tmp_path, device="cpu", dtype=dtype)
    assert len(voice.speak("One sentence. Another one.", seconds=1.2)) == 1.2 * 24_000
