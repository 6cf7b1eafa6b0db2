"""`UpstreamBackend` against real servers. The same model in this process is the oracle."""

import json
import re
import signal
from contextlib import closing
from typing import Any, NamedTuple

import pytest
from helpers.small_lm import generate_events
from helpers.support import make_random_events, wait_until
from helpers.upstream_servers import (
    API_KEY,
    CONTEXT_LENGTH,
    make_llama_server,
    make_vllm_server,
    run_segments,
    save_upstream_model,
)

from rubato_sdk.errors import TruncationError, UpstreamError
from rubato_sdk.lm import Prompter
from rubato_sdk.lm.duration_constraints import build_duration_limits
from rubato_sdk.lm.gguf_export import export_gguf
from rubato_sdk.lm.sampling import SamplingSettings
from rubato_sdk.tts.backend import Segment, VoicePrompt
from rubato_sdk.tts.lm_backend import LanguageModelBackend
from rubato_sdk.tts.upstream_backend import UpstreamBackend
from rubato_sdk.tts.upstream_config import Upstream

GREEDY = SamplingSettings(top_k=1)
RARELY_ENDING = SamplingSettings(temperature=2, top_k=0)
LLAMA_CPP = pytest.param("llama.cpp", marks=pytest.mark.slow)
VLLM = pytest.param("vllm", marks=pytest.mark.acceptance)


class Deployment(NamedTuple):
    directory: Any
    model: Any
    server: Any

    def create_backend(self, sampling=None, api_key=API_KEY, timeout=300):
        upstream = Upstream(self.server.url, api_key=api_key, timeout=timeout)
        return UpstreamBackend(self.directory, upstream, sampling)

    def read_metric(self, name):
        pattern = rf"^{name}(?:{{.*}})? (\S+)"
        return float(re.search(pattern, self.server.client.get("/metrics").text, re.M)[1])


def save_gguf_model(directory, codec):
    model = save_upstream_model(directory, codec)
    export_gguf(directory, directory / "model.gguf", "float32")
    return model


@pytest.fixture(scope="module", params=[LLAMA_CPP, VLLM])
def deployment(request, tiny_mimi, tmp_path_factory):
    directory = tmp_path_factory.mktemp("upstream")
    model = save_gguf_model(directory, f"mimi-warp:{tiny_mimi}")
    if request.param == "vllm":
        processor = "rubato_sdk.lm.vllm:SpeechProcessor"
        server = make_vllm_server(directory, "--logits-processors", processor)
    else:  # a request must override each of these defaults
        server = make_llama_server(
            directory / "model.gguf", "--repeat-penalty", 2, "--mirostat", 2, "--min-p", 0.9
        )
    with server:
        yield Deployment(directory, model, server)


def assert_equal_to_local_generation(deployment, segments):
    prompter = Prompter.from_pretrained(deployment.directory)
    expected = run_segments(LanguageModelBackend(deployment.model, prompter, GREEDY), *segments)
    assert [error for _, error in expected] == [None] * len(segments)
    assert run_segments(deployment.create_backend(GREEDY), *segments) == expected


def test_greedy_speech_equals_local_generation(deployment):
    codec = Prompter.from_pretrained(deployment.directory).vocabulary.codec
    voice = VoicePrompt(make_random_events(codec, 4, depth=2))
    segments = [
        Segment(text="Hello there."),
        Segment(text="Hello there.", voice=voice),
        Segment(text="Hi.", frame_count=50, event_count=6),
    ]
    assert_equal_to_local_generation(deployment, segments)


def test_the_seed_determines_the_speech_in_any_batch(deployment):
    backend = deployment.create_backend()
    segments = [Segment(text="Hi.", seed=seed, frame_count=31, event_count=4) for seed in (1, 2)]
    (first, first_error), (second, second_error) = run_segments(backend, *segments)
    assert first_error is second_error is None
    assert (len(first), first.frames) == (len(second), second.frames) == (4, 31)
    assert first != second
    assert run_segments(backend, segments[1]) == [(second, None)]


def test_speech_that_fills_the_context_is_truncated(deployment):
    # Besides the text, the context has BOS, the start marker, one event and the end marker.
    segment = Segment(text="a" * (CONTEXT_LENGTH - 6))
    ((events, error),) = run_segments(deployment.create_backend(RARELY_ENDING), segment)
    assert len(events) == 1, error
    assert isinstance(error, TruncationError)
    assert "filled the model's context" in str(error)


@pytest.mark.parametrize("deployment", [VLLM], indirect=True)
def test_removing_a_segment_stops_the_servers_request(deployment):
    """llama.cpp would finish this model's request before it could be removed."""
    backend = deployment.create_backend(RARELY_ENDING)
    prepared = backend.prepare_segment(Segment(text="Hi."))
    counters = ["vllm:generation_tokens_total", 'vllm:request_success_total.*reason="stop".*']
    token_count, finished_count = map(deployment.read_metric, counters)
    with closing(backend.create_batch(1)) as batch:
        batch.add_segment(0, prepared)
        wait_until(lambda: batch.run_step([0]), 120)
        batch.remove_segment(0)
        wait_until(lambda: deployment.read_metric("vllm:num_requests_running") == 0)
    assert 3 <= deployment.read_metric(counters[0]) - token_count < 12
    assert deployment.read_metric(counters[1]) == finished_count


def test_a_wrong_key_is_refused(deployment):
    with pytest.raises(UpstreamError, match="status 401: set RUBATO_UPSTREAM_API_KEY"):
        deployment.create_backend(api_key="wrong")


def test_another_models_directory_is_refused(deployment, tiny_mimi, tmp_path):
    save_upstream_model(tmp_path, f"mimi:{tiny_mimi}")
    with pytest.raises(UpstreamError, match="speech tokens of mimi at"):
        deployment._replace(directory=tmp_path).create_backend()


@pytest.mark.parametrize("deployment", [LLAMA_CPP], indirect=True)
def test_a_suspended_server_times_out_and_recovers(deployment):
    backend = deployment.create_backend(timeout=1.5)
    deployment.server.send_signal(signal.SIGSTOP)
    ((_, error),) = run_segments(backend, Segment(text="Hi."))
    deployment.server.send_signal(signal.SIGCONT)
    assert "timeout=1.5 s" in str(error)
    assert run_segments(backend, Segment(text="Hi.", frame_count=9, event_count=1))[0][1] is None


@pytest.mark.slow
def test_a_fixed_rate_model_whose_end_marker_is_a_stop_token(tiny_mimi, tmp_path):
    model = save_gguf_model(tmp_path, f"mimi-fixed:{tiny_mimi}")
    override = ["--override-kv", "tokenizer.ggml.eot_token_id=int:260"]
    with make_llama_server(tmp_path / "model.gguf", *override) as server:
        segments = [Segment(text="Hello."), Segment(text="Hi.", frame_count=60, event_count=30)]
        assert_equal_to_local_generation(Deployment(tmp_path, model, server), segments)


@pytest.mark.parametrize("deployment", [VLLM], indirect=True)
@pytest.mark.parametrize("timing", [{"seconds": 0.5}, {"max_seconds": 0.4}])
def test_the_logits_processor_inside_vllm_equals_transformers(deployment, timing):
    prompter = Prompter.from_pretrained(deployment.directory)
    texts = ["Hi.", "Hello there."]
    limits = build_duration_limits(prompter.vocabulary, **timing)
    body = {
        "prompt": [prompter(text)["input_ids"][0].tolist() for text in texts],
        "temperature": 0,
        "max_tokens": 30,
        "vllm_xargs": {"rubato_limits": list(limits)},
        "return_token_ids": True,
    }
    choices = deployment.server.client.post("/v1/completions", json=body).json()["choices"]
    actual = [prompter.vocabulary.to_events(choice["token_ids"]) for choice in choices]
    assert actual == generate_events(deployment.model, prompter, texts, {}, **timing)

    response = deployment.server.client.post(
        "/v1/completions", json=body | {"repetition_penalty": 1.2}
    )
    assert response.status_code == 400
    assert "penalties" in json.dumps(response.json())
