"""The options of a language model's training run. This module does not import torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rubato_sdk.errors import InputError
from rubato_sdk.io.files import PathLike
from rubato_sdk.tokens.vocabulary import validate_layout
from rubato_sdk.validation import validate_float, validate_int, validate_positive, validate_seed

_INTEGER_RANGES = {
    "steps": (1, 1 << 40),
    "lora_rank": (1, 1024),
    "context": (1, 1 << 30),
    "batch_tokens": (1, 1 << 40),
    "micro_batches": (1, 1 << 20),
    "validation_clips": (0, 1 << 20),
    "save_every": (1, 1 << 40),
    "keep_checkpoints": (0, 1 << 20),
}


@dataclass(frozen=True, kw_only=True)
class LanguageModelOptions:
    """The options of `prepare_training`, which `rubato train lm --help` describes.

    None selects a default that depends on the model, the data or the device. Raises `InputError`
    if a value is out of range.
    """

    layout: str = "flat"
    lora_rank: int | None = None
    """The rank of the adapters. None trains all the weights."""
    depth: int | None = None
    tags: Sequence[str] = ()

    kinds: Mapping[str, float] | Sequence[str] | None = None
    """The kinds of example, with or without weights, as for `TrainingRows`."""
    conversations: PathLike | None = None
    """A JSONL file with one dialogue on each line."""
    speakers: Sequence[str] = ()
    where: Sequence[str] = ()
    """With `speakers`, selects the clips of every corpus, as for `filter_corpus`."""
    repeats: Sequence[float] = ()
    """How often an epoch uses each corpus."""
    context: int | None = None
    prompt_seconds: float | None = None
    length_share: float = 0.5
    global_speakers: bool = False
    validation_clips: int | None = None
    validation_corpus: PathLike | None = None

    steps: int | None = None
    epochs: float | None = None
    """The passes over the training examples, if `steps` is None."""
    learning_rate: float | None = None
    batch_tokens: int | None = None
    """The positions in one rank's batch, padding included. A batch has at least one example."""
    micro_batches: int = 1
    """The forward passes into which a batch is split, to save memory."""
    bfloat16: bool | None = None
    gradient_checkpointing: bool = False
    seed: int = 0

    save_every: int = 200
    keep_checkpoints: int = 2
    sample_text: str | None = None
    sample_seconds: float = 4.0
    """The maximum length of the audio sample in TensorBoard. 0 disables the sample."""

    def __post_init__(self) -> None:
        validate_layout(self.layout)
        for name, (minimum, maximum) in _INTEGER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                validate_int(value, name, minimum, maximum)
        for name in ("epochs", "learning_rate"):
            if (value := getattr(self, name)) is not None:
                validate_positive(value, name)
        if self.steps is not None and self.epochs is not None:
            raise InputError(f"pass steps ({self.steps}) or epochs ({self.epochs:g}), not both")
        if self.validation_clips and self.validation_corpus is not None:
            raise InputError("pass validation_clips or validation_corpus, not both")
        for name in ("tags", "kinds", "speakers", "where"):
            if isinstance(value := getattr(self, name), str):
                raise InputError(f"`{name}` must be a list, such as [{value!r}], not a string")
        validate_float(self.prompt_seconds or 0, "prompt_seconds", 0, 3600)
        validate_float(self.length_share, "length_share", 0, 1)
        validate_float(self.sample_seconds, "sample_seconds", 0, 60)
        validate_seed(self.seed)
