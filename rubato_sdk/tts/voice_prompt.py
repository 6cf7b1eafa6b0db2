"""Converts a caller's voice prompt to events of a model's vocabulary."""

from __future__ import annotations

import os
from functools import cached_property

import torch

from rubato_sdk.audio.reading import open_audio
from rubato_sdk.errors import InputError
from rubato_sdk.events import Events, is_event_file
from rubato_sdk.io.files import PathLike
from rubato_sdk.runtime.device import Runtime
from rubato_sdk.tokenizer import Tokenizer
from rubato_sdk.tokens.vocabulary import Vocabulary
from rubato_sdk.tts.backend import VoicePrompt

MAX_PROMPT_SECONDS = 60

PromptSource = VoicePrompt | Events | PathLike | bytes
"""A prompt, its events, the path of an event file or a recording, or a recording's bytes."""


class PromptEncoder:
    """Loads the codec's encoder when the first recording needs it."""

    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self._vocabulary = vocabulary
        self._device = device

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        placement = self._vocabulary.codec.default_placement
        return Tokenizer(self._vocabulary, placement, Runtime.choose(self._device, None))

    def encode_prompt(self, source: PromptSource, text: str | None) -> VoicePrompt:
        """Implement `Voice.encode_prompt`."""
        if isinstance(source, VoicePrompt):
            text = source.text if text is None else text
            source = source.events
        if not isinstance(text, str | None):
            raise InputError(f"a voice prompt's text must be a string, not {type(text).__name__}")
        events = self._read_events(source)
        vocabulary = self._vocabulary
        vocabulary.codec.check_same(events.codec, "the voice prompt's events")
        if not events or events.seconds > MAX_PROMPT_SECONDS:
            raise InputError(
                f"a voice prompt must have from one event to {MAX_PROMPT_SECONDS} s of speech"
            )
        if events.depth < vocabulary.depth:
            raise InputError(
                f"the voice prompt has depth {events.depth}, but the model has {vocabulary.depth}"
            )
        return VoicePrompt(events.with_depth(vocabulary.depth), text)

    def _read_events(self, source: object) -> Events:
        if isinstance(source, Events):
            return source
        if not isinstance(source, str | os.PathLike | bytes):
            raise InputError(
                "voice must be a VoicePrompt, Events, a path or a recording's bytes, not "
                f"{type(source).__name__}"
            )
        if not isinstance(source, bytes) and is_event_file(source):
            return Events.load(source)
        windows = []
        with open_audio(source) as reader:
            for window in self._tokenizer.encode_windows(reader):
                windows.append(window)
                if sum(events.seconds for events in windows) > MAX_PROMPT_SECONDS:
                    break
        return Events.join(windows)
