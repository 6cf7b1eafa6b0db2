"""Drives a server process with random clients, and samples its resources between the waves."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import openai
import psutil
from websockets.exceptions import ConnectionClosedError

from helpers.server import create_speech, receive_until, send_message

SENTENCES = ["Good morning.", "It is 10:30, I think.", "Please wait. We are nearly there."]
LONG_TEXT = "The quick brown fox jumps over the lazy dog. " * 80
FORMATS = ["mp3", "opus", "aac", "flac", "wav", "pcm"]


class ResourceSample(NamedTuple):
    elapsed_seconds: float
    rss_megabytes: float
    """Without mapped files, whose pages the kernel may reclaim at any time."""
    file_count: int
    thread_count: int


def read_response(server, speech_api, rng):
    response = create_speech(
        speech_api,
        rng.choice(SENTENCES),
        response_format=rng.choice(FORMATS),
        stream_format=rng.choice(["audio", "sse"]),
        speed=rng.choice([1, 1, 0.5, 3]),
        extra_body={"seed": rng.randrange(1000)},
    )
    assert len(response.content) > 1000


def disconnect_mid_stream(server, speech_api, rng):
    api = speech_api.with_streaming_response
    with create_speech(api, LONG_TEXT, response_format=rng.choice(FORMATS[:3])):
        time.sleep(rng.uniform(0, 0.1))


def disconnect_before_response(server, speech_api, rng):
    with suppress(openai.APITimeoutError):
        create_speech(speech_api, LONG_TEXT, response_format="flac", timeout=rng.uniform(0.01, 0.2))


def read_slowly(server, speech_api, rng):
    with create_speech(speech_api.with_streaming_response, " ".join(SENTENCES)) as response:
        for _ in zip(range(rng.randrange(1, 20)), response.iter_bytes(1000), strict=False):
            time.sleep(0.1)


def send_invalid_request(server, speech_api, rng):
    data = rng.choice([rng.randbytes(200), b" " * 70_000, b'{"input": "..."}', b'{"speed": 9}'])
    assert server.fetch_text("/v1/audio/speech", data)[0] in (400, 413, 429)
    assert server.fetch_text(f"/{rng.randbytes(8).hex()}")[0] == 404
    assert server.fetch_text("/v1/models", Authorization="Bearer wrong")[0] == 401


def speak_live_text(server, speech_api, rng):
    with server.connect_socket("/v1/speak") as socket:
        for word in SENTENCES[-1].split():
            send_message(socket, "text", text=f"{word} ")
        socket.send(rng.randbytes(20))
        receive_until(socket, "words")
        match rng.randrange(3):
            case 0:
                send_message(socket, "finish")
                assert receive_until(socket, "done")[1][-1]["text"] == SENTENCES[-1]
            case 1:
                send_message(socket, "cancel")
                receive_until(socket, "cancelled")
            case _:
                socket.socket.shutdown(2)  # with no closing handshake


def abandon_decode_socket(server, speech_api, rng):
    with server.connect_socket("/v1/decode") as socket:
        socket.recv()
        socket.send(json.dumps([rng.randrange(20_000) for _ in range(9)]))
        socket.recv()


CLIENTS = [
    read_response,
    disconnect_mid_stream,
    disconnect_before_response,
    read_slowly,
    send_invalid_request,
    speak_live_text,
    abandon_decode_socket,
]


def run_client(client, server, speech_api, seed):
    """Return the name of `client`, or "rejected" if the server was full."""
    try:
        client(server, speech_api, random.Random(seed))
    except openai.RateLimitError:
        return "rejected"
    except ConnectionClosedError as error:
        assert error.rcvd.code == 1013
        return "rejected"
    return client.__name__


def run_soak(server, seconds, max_cores):
    """Run waves of up to three times the capacity, each of which must leave every slot free.

    The waves are paced, so that the server and this process together average `max_cores`. Returns
    the counts of the clients' outcomes, and a `ResourceSample` for each wave.
    """
    rng = random.Random(0)
    process = psutil.Process(server.process.pid)
    max_client_count = max(3 * int(server.fetch_metrics()["rubato_capacity"]), len(CLIENTS))
    outcomes = Counter()
    samples = []

    def get_cpu_seconds():
        return sum(process.cpu_times()[:2]) + time.process_time()

    start_time = time.monotonic()
    start_cpu_seconds = get_cpu_seconds()
    clients = [*CLIENTS, *CLIENTS]
    while time.monotonic() - start_time < seconds:
        with server.create_client() as client, ThreadPoolExecutor(len(clients)) as executor:
            futures = [
                executor.submit(run_client, function, server, client.audio.speech, rng.random())
                for function in clients
            ]
            outcomes.update(future.result() for future in futures)
        server.wait_until_idle()
        paced_seconds = min((get_cpu_seconds() - start_cpu_seconds) / max_cores, seconds)
        time.sleep(max(0, start_time + paced_seconds - time.monotonic()))
        memory = process.memory_info()
        samples.append(
            ResourceSample(
                elapsed_seconds=time.monotonic() - start_time,
                rss_megabytes=(memory.rss - memory.shared) / 1e6,
                file_count=process.num_fds(),
                thread_count=process.num_threads(),
            )
        )
        clients = rng.choices(CLIENTS, k=rng.randint(1, max_client_count))
    return outcomes, samples
