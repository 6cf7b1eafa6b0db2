"""`UpstreamBackend` against mock servers, which also fail in ways that real ones rarely do."""

import asyncio
import gc
import json
import logging
import shutil
import socket
import threading
import time
import traceback
from contextlib import closing

import numpy as np
import pytest
from helpers.mock_upstream import WAIT_FOR_DISCONNECT, MockUpstream
from helpers.small_lm import make_byte_tokenizer
from helpers.support import make_random_events, wait_until
from helpers.upstream_servers import API_KEY, run_segments, save_upstream_model
from transformers import AutoTokenizer

from rubato_sdk import Vocabulary
from rubato_sdk.errors import InputError, TruncationError, UpstreamError
from rubato_sdk.lm import extend
from rubato_sdk.lm.sampling import SamplingSettings
from rubato_sdk.lm.stacked_config import STACKED_CONFIG_KEY
from rubato_sdk.tts.backend import Segment, VoicePrompt
from rubato_sdk.tts.upstream_backend import UpstreamBackend
from rubato_sdk.tts.upstream_config import Upstream

START, END = 259, 260
DURATION_1, CODEBOOK_0, CODEBOOK_1 = 261, 517, 581
EVENT = [DURATION_1 + 7, CODEBOOK_0 + 5, CODEBOOK_1 + 9]
HELLO = Segment(text="Hello.")
EXACT = Segment(text="Hello.", frame_count=40, event_count=5)
both_engines = pytest.mark.parametrize("server", ["llamacpp", "vllm"], indirect=True)


@pytest.fixture(scope="module")
def directory(tiny_mimi, tmp_path_factory):
    directory = tmp_path_factory.mktemp("upstream")
    save_upstream_model(directory, f"mimi-warp:{tiny_mimi}")
    return directory


@pytest.fixture(scope="module")
def text_tokenizer(directory):
    return AutoTokenizer.from_pretrained(directory)


@pytest.fixture
def server(request, text_tokenizer):
    with MockUpstream(getattr(request, "param", "llamacpp"), text_tokenizer, DURATION_1) as server:
        yield server


@pytest.fixture
def backend(directory, server):
    backend = UpstreamBackend(directory, Upstream(server.url, api_key=API_KEY))
    wait_until(lambda: server.closed_completions)
    server.completions.clear()
    server.closed_completions.clear()
    return backend


def run_script(backend, server, items, segment=HELLO):
    server.generate = lambda body: items
    return run_segments(backend, segment)[0]


@both_engines
def test_ids_in_any_grouping_become_events_and_ids_after_the_end_are_dropped(backend, server):
    items = [*EVENT[:2], [EVENT[2], *EVENT], b": comment\n\n", [END, 1], "stop"]
    events, error = run_script(backend, server, items)
    assert error is None
    assert events.durations.tolist() == [8, 8]
    assert events.codes.tolist() == [[5, 9], [5, 9]]


@both_engines
@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([40], "ignored the speech grammar: it sent id 40 after 1 events"),
        ([DURATION_1, CODEBOOK_1], "ignored the speech grammar"),
        ([DURATION_1, END], "ignored the speech grammar"),
        ([START], "ignored the speech grammar"),
        (["stop"], "stopped before the speech's end marker"),
        ([], "ended before the speech did"),
        ([{"error": {"message": f"Hello. {API_KEY}"}}], "reported an error"),
        ([b"data: {broken\n\n"], "not that of vLLM or llama.cpp"),
        ([[-1]], "not that of vLLM or llama.cpp"),
        ([[1 << 70]], "not that of vLLM or llama.cpp"),
    ],
)
def test_a_faulty_stream_fails_after_its_valid_events(backend, server, items, message):
    events, error = run_script(backend, server, [*EVENT, *items])
    assert len(events) == 1
    assert isinstance(error, UpstreamError)
    assert message in str(error)
    assert run_script(backend, server, [*EVENT, END])[1] is None


def test_empty_speech_is_an_error(backend, server):
    events, error = run_script(backend, server, [END])
    assert events is None
    assert "end marker after 0 events" in str(error)


def test_exact_length_follows_the_bias_with_one_request_for_each_event(backend, server):
    def generate(body):
        bias = dict(body["logit_bias"])
        allowed_ids = [i for i in range(DURATION_1, CODEBOOK_0) if bias.get(i, 0) > -100]
        return [max(allowed_ids), *EVENT[1:], "length"]

    server.generate = generate
    ((events, error),) = run_segments(backend, EXACT)
    assert error is None
    assert (len(events), events.frames) == (5, 40)
    prompts = [body["prompt"] for body in server.completions]
    assert prompts[-1] == prompts[0] + backend.vocabulary.to_ids(events[:4]).tolist()
    assert len({body["seed"] for body in server.completions}) == 5


def test_an_ignored_bias_is_an_error_and_not_a_wrong_length(backend, server):
    _, error = run_script(backend, server, [DURATION_1 + 200, *EVENT[1:]], EXACT)
    assert isinstance(error, UpstreamError)
    assert "ignored logit_bias" in str(error)


@both_engines
def test_the_servers_token_limit_is_a_truncation(backend, server):
    events, error = run_script(backend, server, [*EVENT, DURATION_1, "length"])
    assert len(events) == 1
    assert isinstance(error, TruncationError)


@pytest.mark.parametrize("duration", [1, 256])
def test_endless_speech_is_truncated_at_the_limits(backend, server, duration):
    limits = backend.prepare_segment(HELLO).limits
    events, error = run_script(backend, server, [[DURATION_1 + duration - 1, *EVENT[1:]] * 500])
    assert isinstance(error, TruncationError)
    assert len(events) == min(limits.max_event_count, limits.frame_count // duration)


@both_engines
def test_requests_fit_the_servers_context(directory, server):
    server.context_length = 40
    backend = UpstreamBackend(directory, server.url)
    _, error = run_script(backend, server, [EVENT * 50])
    body = server.completions[-1]
    assert 36 < len(body["prompt"]) + body["max_tokens"] <= 40
    assert "context" in str(error)
    with pytest.raises(InputError, match="context"):
        backend.prepare_segment(Segment(text="Hello.", frame_count=160, event_count=20))


def test_the_voice_prompt_and_the_seed_reach_the_server(backend, server):
    voice = make_random_events(backend.vocabulary.codec, 4, depth=2)
    for seed in (1, 1, (1 << 63) - 1):
        segment = Segment(text="Hello.", seed=seed, voice=VoicePrompt(voice))
        run_script(backend, server, [*EVENT, END], segment)
    first, second, third = server.completions
    assert np.array_equal(first["prompt"][1:13], backend.vocabulary.to_ids(voice))
    assert first == second
    assert first["seed"] != third["seed"] < 1 << 31


def test_removing_a_segment_closes_only_its_request(backend, server):
    server.generate = lambda body: [*EVENT, WAIT_FOR_DISCONNECT]
    with closing(backend.create_batch(2)) as batch:
        for key in ("removed", "kept"):
            batch.add_segment(key, backend.prepare_segment(Segment(text=key)))
            wait_until(lambda key=key: batch.run_step([key]))
        batch.remove_segment("removed")
        wait_until(lambda: server.closed_completions, timeout=2)
        assert batch.run_step(["removed", "kept"]) == []
        assert server.closed_completions == server.completions[:1]
    wait_until(lambda: len(server.closed_completions) == 2, timeout=2)


def test_a_dropped_batch_closes_its_requests_and_its_thread(backend, server):
    server.generate = lambda body: [WAIT_FOR_DISCONNECT]
    batch = backend.create_batch(1)
    batch.add_segment(0, backend.prepare_segment(HELLO))
    wait_until(lambda: server.completions)
    del batch
    gc.collect(0)
    wait_until(lambda: server.closed_completions, timeout=2)
    assert "rubato-upstream" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.slow
def test_the_timeout_applies_to_each_id_and_comments_do_not_extend_it(directory, server):
    backend = UpstreamBackend(directory, Upstream(server.url, timeout=1))

    def generate(body):
        for _ in range(6):
            yield EVENT
            time.sleep(0.2)
        yield WAIT_FOR_DISCONNECT

    server.generate = generate
    ((events, error),) = run_segments(backend, HELLO)
    assert len(events) == 6
    assert "timeout=1 s" in str(error)


@both_engines
def test_an_ignored_grammar_is_refused_at_startup(directory, server):
    server.generate = lambda body: [40, "length"]
    with pytest.raises(UpstreamError, match="ignored the speech grammar"):
        UpstreamBackend(directory, server.url)


@pytest.mark.parametrize(
    ("codec", "depth", "extra_tokens"),
    [("mimi-warp", 1, 1), ("mimi-warp", 3, 1), ("mimi-warp", 2, 2), ("mimi", 2, 1), (None, 0, 0)],
)
def test_another_speech_vocabulary_is_refused(
    directory, server, tiny_mimi, codec, depth, extra_tokens
):
    server.tokenizer = make_byte_tokenizer()
    server.tokenizer.add_tokens([f"extra{index}" for index in range(extra_tokens)])
    if codec:
        vocabulary = Vocabulary.from_pretrained(f"{codec}:{tiny_mimi}", depth=depth)
        extend(server.tokenizer, None, vocabulary)
    with pytest.raises(UpstreamError, match="speech tokens of mimi-warp at depth 2"):
        UpstreamBackend(directory, server.url)


def test_another_text_vocabulary_is_refused(directory, server):
    server.replies["/detokenize"] = (200, {}, b'{"content": "other words"}')
    with pytest.raises(UpstreamError, match="another text vocabulary"):
        UpstreamBackend(directory, server.url)


def test_a_server_that_restarts_with_another_model_is_refused(backend, server):
    assert run_script(backend, server, EVENT)[1] is not None
    server.tokenizer = make_byte_tokenizer()
    events, error = run_script(backend, server, [*EVENT, END])
    assert events is None
    assert "speech tokens" in str(error)


def test_several_models_require_a_name(directory, server):
    server.model_names = ["first", "second"]
    with pytest.raises(UpstreamError, match=r"\['first', 'second'\]"):
        UpstreamBackend(directory, server.url)
    UpstreamBackend(directory, Upstream(f"{server.url}/v1/", model="second"))
    assert server.completions[-1]["model"] == "second"


def test_another_engine_is_refused(directory, server):
    server.engine = "other"
    with pytest.raises(UpstreamError, match="owned by 'other'"):
        UpstreamBackend(directory, server.url)
    server.replies["/v1/models"] = (200, {}, b"<html>")
    with pytest.raises(UpstreamError, match="not that of vLLM"):
        UpstreamBackend(directory, server.url)


def test_an_unreachable_server_is_named(directory):
    with socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistened_socket.getsockname()[1]}"
        with pytest.raises(UpstreamError, match=f"{url}: can't connect"):
            UpstreamBackend(directory, url)


def test_a_stacked_model_is_refused_before_any_request(directory, server, tmp_path):
    config_path = shutil.copytree(directory, tmp_path / "model") / "config.json"
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config | {STACKED_CONFIG_KEY: {}}))
    with pytest.raises(InputError, match="is a stacked model"):
        UpstreamBackend(config_path.parent, server.url)
    assert server.requests == []


def test_a_temperature_above_the_limit_is_refused(directory, server):
    with pytest.raises(InputError, match="temperature must be a number from 0 to 2"):
        UpstreamBackend(directory, server.url, SamplingSettings(temperature=3))


def test_the_constructor_works_inside_an_event_loop(directory, server):
    async def create_backend():
        return UpstreamBackend(directory, server.url)

    assert asyncio.run(create_backend()).vocabulary.depth == 2


@pytest.mark.parametrize("status", [401, 500])
def test_errors_and_logs_omit_the_key_and_the_text(backend, server, caplog, status):
    caplog.set_level(logging.DEBUG)
    server.replies["/completion"] = (status, {}, f"{API_KEY} {HELLO.text}".encode())
    ((_, error),) = run_segments(backend, HELLO)
    output = "".join(traceback.format_exception(error)) + caplog.text
    assert f"status {status}" in output
    assert API_KEY not in output
    assert HELLO.text not in output
    assert server.url not in str(error)
    assert {headers["Authorization"] for _, headers in server.requests} == {f"Bearer {API_KEY}"}


def test_proxy_variables_and_redirects_reach_no_other_server(
    directory, server, text_tokenizer, monkeypatch
):
    with MockUpstream("llamacpp", text_tokenizer, DURATION_1) as other_server:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", other_server.url)
        backend = UpstreamBackend(directory, server.url)
        server.replies["/completion"] = (307, {"Location": f"{other_server.url}/completion"}, b"")
        ((_, error),) = run_segments(backend, HELLO)
    assert "redirects are not followed" in str(error)
    assert other_server.requests == []
