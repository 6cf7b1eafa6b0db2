"""Speaks several texts concurrently, each as it is written word by word. Needs the `tts` extra.

python demos/generate_and_stream.py "Hello there." "And hello to you."
"""

import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from rubato_sdk import configure_process
from rubato_sdk.audio.writing import audio_file
from rubato_sdk.tts import Voice


def generate_words(text: str) -> Iterator[str]:
    """Stand in for a language model that writes 50 words a second."""
    for word in re.findall(r"\s*\S+", text):
        time.sleep(0.02)
        yield word


def write_utterance(index: int, text: str) -> str:
    """Stream the audio of `text` to a file, and return a summary line."""
    path = f"speech-{index}.wav"
    start_time = time.perf_counter()
    latencies = []
    with engine.open() as stream, audio_file(path, stream.sample_rate) as write_samples:
        executor.submit(stream.feed_text, generate_words(text))
        for chunk in stream:
            latencies.append(time.perf_counter() - start_time)
            write_samples(chunk)
        seconds = stream.get_progress().seconds
    return f"{path}: {seconds:.2f} s, first audio after {1000 * latencies[0]:.0f} ms"


texts = sys.argv[1:] or ["Hello there."]
voice = Voice.from_pretrained()
configure_process()
with voice.create_engine(len(texts)) as engine, ThreadPoolExecutor(2 * len(texts)) as executor:
    print(*executor.map(write_utterance, range(len(texts)), texts), sep="\n")
