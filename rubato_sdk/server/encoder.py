"""The server's encoder, which the live route and the page's uploads share."""

from __future__ import annotations

import threading
from dataclasses import replace

from rubato_sdk.runtime.device import Runtime
from rubato_sdk.tokenizer import Tokenizer
from rubato_sdk.tokens.vocabulary import Vocabulary

_MIN_DEPTH = 16


class SharedEncoder:
    """Loads the encoder of `voice_vocabulary` on first use, since many servers never need it.

    Attributes:
        vocabulary: The voice's, at the greatest depth that clients may request. Audio is encoded
            at that depth, and the codes are then truncated.
    """

    def __init__(self, voice_vocabulary: Vocabulary, device: str | None) -> None:
        depth = max(voice_vocabulary.depth, min(_MIN_DEPTH, voice_vocabulary.codec.max_depth))
        self.vocabulary = replace(voice_vocabulary, depth=depth)
        self._device = device
        self._lock = threading.Lock()
        self._tokenizer: Tokenizer | None = None

    def load_tokenizer(self, event_rate: float) -> Tokenizer:
        """Return a tokenizer for `event_rate`, or raise `InputError`. The first call blocks."""
        codec = self.vocabulary.codec
        codec.validate_event_rate(event_rate)
        with self._lock:
            if self._tokenizer is None:
                runtime = Runtime.choose(self._device, None)
                self._tokenizer = Tokenizer(self.vocabulary, codec.default_placement, runtime)
        return self._tokenizer.with_rate(event_rate)
