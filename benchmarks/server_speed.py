"""How many real-time clients `rubato serve` sustains with the shipped voice, and its overload.

python benchmarks/server_speed.py [--peer CHECKOUT]

CHECKOUT is another release, whose `demos/server` gets the same load.
"""

import argparse
import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

import httpx2
import numpy as np
from common import REPOSITORY_ROOT, Report
from load_generator import JITTER_BUFFER_SECONDS, LoadResult

TARGET_CLIENT_COUNT = 12
CLIENT_COUNTS = (1, TARGET_CLIENT_COUNT, 16)
OVERLOAD_CLIENT_COUNT = 64
RUN_SECONDS = 12
BYTES_PER_SECOND = 2 * 24_000
SENTENCES = (
    "Your parcel left our warehouse this morning, and it should arrive before Friday.",
    "I have moved the appointment to half past three.",
    "The next train to the airport leaves from platform nine in about twelve minutes.",
    "Would you like me to read the rest of the message, or save it for later?",
    "Tomorrow starts cloudy, with a light wind from the west and some rain in the evening.",
    "That restaurant is closed today, but I found two others within a short walk.",
    "Please hold the line while I look up your account.",
)


@dataclass
class ServerResult(LoadResult):
    """`underrun_count` counts responses. `rejection_seconds` has the latency of each 429."""

    rejection_seconds: list[float] = field(default_factory=list)

    def format_summary(self) -> str:
        """Return the time to first audio, and the counts of underruns and rejections."""
        return (
            f"{self.format_first_audio()}; {self.underrun_count} underruns in "
            f"{len(self.first_audio_seconds)} responses; {len(self.rejection_seconds)} refused"
        )


@contextmanager
def start_server(checkout: Path, *options: str) -> Iterator[str]:
    """Run the server of `checkout` on loopback, and yield its URL once it accepts connections."""
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        address = free_socket.getsockname()
    with subprocess.Popen(
        [sys.executable, checkout / "demos" / "server", f"--port={address[1]}", *options],
        env=os.environ | {"PYTHONPATH": str(checkout), "RUBATO_API_KEY": ""},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(address):
                    break
                time.sleep(0.2)
            else:
                sys.exit(f"the server in {checkout} exited with status {process.returncode}")
            yield f"http://127.0.0.1:{address[1]}"
        finally:
            process.terminate()


async def play_speech(client: httpx2.AsyncClient, text: str, result: ServerResult) -> float:
    """Request `text`, add its figures to `result`, and return the time when its playback ends."""
    start_time = time.perf_counter()
    playback_end_time = start_time + JITTER_BUFFER_SECONDS
    has_audio = False
    has_underrun = False
    body = {"model": "tts-1", "voice": "alloy", "input": text, "response_format": "pcm"}
    async with client.stream("POST", "/v1/audio/speech", json=body) as response:
        if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            result.rejection_seconds.append(time.perf_counter() - start_time)
            return start_time + 1
        async for data in response.raise_for_status().aiter_raw():
            now = time.perf_counter()
            if not has_audio:
                result.first_audio_seconds.append(now - start_time)
                has_audio = True
            has_underrun |= now > playback_end_time
            playback_end_time = max(now, playback_end_time) + len(data) / BYTES_PER_SECOND
    result.underrun_count += has_underrun
    return playback_end_time


async def run_clients(
    url: str, client_count: int, seconds: float, sentence_count: int = 1
) -> ServerResult:
    """Start the clients over one second. Each makes its next request when its playback ends."""
    result = ServerResult()

    async def run_client(index: int) -> None:
        request_time = start_time + index / client_count
        while request_time < start_time + seconds:
            await asyncio.sleep(request_time - time.perf_counter())
            text = " ".join(
                SENTENCES[(index + offset) % len(SENTENCES)] for offset in range(sentence_count)
            )
            request_time = await play_speech(client, text, result)
            index += 1

    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(
        base_url=url, trust_env=False, timeout=120, limits=limits
    ) as client:
        await client.get("/")  # the first request imports modules
        start_time = time.perf_counter()
        await asyncio.gather(*map(run_client, range(client_count)))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, metavar="CHECKOUT")
    options = parser.parse_args()
    report = Report()
    peer_summaries = {}
    if options.peer:
        with start_server(options.peer.resolve()) as url:
            result = asyncio.run(run_clients(url, TARGET_CLIENT_COUNT, RUN_SECONDS))
        peer_summaries[TARGET_CLIENT_COUNT] = result.format_summary()
    # With this capacity, only the measured load limits admission.
    with start_server(REPOSITORY_ROOT, f"--capacity={OVERLOAD_CLIENT_COUNT}") as url:
        results = {}
        for count in CLIENT_COUNTS:
            results[count] = asyncio.run(run_clients(url, count, RUN_SECONDS))
            job = f"{count} real-time clients: first audio"
            report.add_row(job, results[count].format_summary(), peer_summaries.get(count, ""))
        overload = asyncio.run(run_clients(url, OVERLOAD_CLIENT_COUNT, 1, sentence_count=3))
    job = f"{OVERLOAD_CLIENT_COUNT} long requests in one second"
    report.add_row(f"{job}: first audio", overload.format_summary())
    report.check_at_most(job, overload.underrun_count, 0, "underruns", in_docs=False)
    if overload.rejection_seconds:
        milliseconds = 1000 * np.percentile(overload.rejection_seconds, 95)
        report.add_row(f"{job}: time to 429", f"p95 {milliseconds:.0f} ms")
    result = results[TARGET_CLIENT_COUNT]
    job = f"{TARGET_CLIENT_COUNT} real-time clients"
    report.check_at_most(job, result.underrun_count, 0, "underruns", in_docs=False)
    report.check_at_most(job, len(result.rejection_seconds), 0, "refused", in_docs=False)
    milliseconds = 1000 * np.percentile(result.first_audio_seconds, 95)
    report.check_below(f"{job}: first audio at p95", milliseconds, 150, "ms", in_docs=False)
    report.finish()


if __name__ == "__main__":
    main()
