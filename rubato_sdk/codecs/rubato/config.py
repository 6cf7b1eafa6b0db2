"""RubatoCodec's `config.json`. A `Literal` is the only supported value of its key.

A key with no default must be present, since omitting it selects another architecture.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from rubato_sdk.config.hub import convert_model_config
from rubato_sdk.placement.firing import COMPARISON_OFFSETS
from rubato_sdk.spec import RUBATO

DEFAULT_SEMANTIC_MODEL = "facebook/w2v-bert-2.0"
LOG_MEL_SEMANTIC_MODEL = "log-mel"
"""The `semantic_model` of a codec that reads log mel features instead of w2v-BERT's output."""
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
_Sizes = Annotated[tuple[Size, ...], msgspec.Meta(min_length=1)]
_FsqLevels = tuple[Literal[8], Literal[8], Literal[8], Literal[8]]


def _check_value(is_valid: bool, message: str, value: object) -> None:
    if not is_valid:
        raise ValueError(f"{message}; got {value}")


class EncoderConfig(msgspec.Struct, frozen=True):
    """The `codec_encoder` section."""

    ngf: Size
    hidden_dim: Size
    up_ratios: _Sizes
    dilations: _Sizes
    activation: Literal["snake_beta"] | None = None

    def __post_init__(self) -> None:
        _check_value(
            math.prod(self.up_ratios) == RUBATO.input_hop and min(self.up_ratios) > 1,
            f"up_ratios must be strides above 1 whose product is {RUBATO.input_hop}",
            self.up_ratios,
        )


class QuantizerConfig(msgspec.Struct, frozen=True):
    """The `codec_decoder.quantizer` section."""

    mode: Literal["rvq"]
    residual_type: Literal["vq"]
    num_quantizers: Size = RUBATO.max_depth
    vq_codebook_dim: Size = 8
    cb1_type: Literal["fsq"] | None = None
    codebook_size: Literal[4096] | None = None
    cb1_codebook_size: Literal[4096] | None = None
    fsq_levels: _FsqLevels | None = None
    cb1_fsq_levels: _FsqLevels | None = None


class DecoderConfig(msgspec.Struct, frozen=True):
    """The `codec_decoder` section."""

    activation: Literal["snake_beta"]
    conv_padding_mode: Literal["causal_full"]
    quantizer: QuantizerConfig
    vq_dim: Size
    hidden_dim: Size
    depth: Size
    heads: Size
    upsampler_factors: tuple[Size]
    upsampler_kernel_sizes: tuple[Size]
    output_n_fft: Size
    output_hop_length: Size
    mlp_expansion: Size = 4
    embed_kernel_size: Size = 7
    resnet_kernel_size: Size = 3
    pos_emb_dim: Size | None = None
    attn_causal: Literal[True] | None = None
    upsampler_activation: Literal["snake_beta"] | None = None

    def __post_init__(self) -> None:
        _check_value(
            self.upsampler_kernel_sizes[0] % self.upsampler_factors[0] == 0,
            "upsampler_kernel_sizes must be a multiple of upsampler_factors "
            f"{self.upsampler_factors}",
            self.upsampler_kernel_sizes,
        )
        _check_value(
            self.hidden_dim % (2 * self.heads) == 0,
            f"heads must divide hidden_dim ({self.hidden_dim}) into an even head size",
            self.heads,
        )
        _check_value(
            self.pos_emb_dim in (None, self.hidden_dim // self.heads),
            f"pos_emb_dim must equal the head size ({self.hidden_dim // self.heads})",
            self.pos_emb_dim,
        )
        _check_value(
            self.output_n_fft % math.lcm(2, self.output_hop_length) == 0
            and self.output_n_fft > self.output_hop_length,
            "output_n_fft must be even, and both a multiple of and greater than output_hop_length "
            f"({self.output_hop_length})",
            self.output_n_fft,
        )


class FiringConfig(msgspec.Struct, frozen=True):
    """The `firing` section."""

    enabled: Literal[True]
    aggregate: Literal["mean"]
    max_gap: Size = 64
    mode: Literal["adaptive", "stride"] | None = None
    decision: Literal["clock"] | None = None
    head_in_budget: Literal[True] | None = None
    grid_compose: Literal["empty"] | None = None
    hnet_ms_offsets: tuple[tuple[int, int], ...] | None = None
    signals: frozenset[str] | None = None

    def __post_init__(self) -> None:
        _check_value(
            self.hnet_ms_offsets in (None, COMPARISON_OFFSETS),
            f"hnet_ms_offsets must be {COMPARISON_OFFSETS}",
            self.hnet_ms_offsets,
        )
        _check_value(
            self.signals in (None, {"hnet_ms", "flux"}),
            "signals must be hnet_ms and flux",
            sorted(self.signals or ()),
        )


class InferenceConfig(msgspec.Struct, frozen=True):
    """The `inference` section. A null window turns windowed decoding off."""

    attention_window_seconds: Annotated[float, msgspec.Meta(ge=0, le=60)] = 6
    decode_window_frames: Size | None = 300
    decode_stride_frames: Size | None = 100
    decode_crossfade_ms: Annotated[float, msgspec.Meta(ge=0)] = 10

    def __post_init__(self) -> None:
        if self.decode_window_frames is not None:
            _check_value(
                0 < self.stride_frames < self.decode_window_frames,
                "decode_stride_frames must be positive and less than decode_window_frames "
                f"({self.decode_window_frames})",
                self.stride_frames,
            )
            _check_value(
                self.decode_crossfade_ms <= 1000 * self.stride_frames / RUBATO.grid,
                f"decode_crossfade_ms must not exceed the stride of {self.stride_frames} frames",
                self.decode_crossfade_ms,
            )

    @property
    def stride_frames(self) -> int:
        """The stride, which is a third of the window if `decode_stride_frames` is null."""
        return self.decode_stride_frames or (self.decode_window_frames or 0) // 3


@dataclass(frozen=True)
class DecodeWindowConfig:
    """Every `stride` frames the decoder restarts, and sees at most `window` frames.

    Each window fades in over the last `crossfade_samples` of the previous one.
    """

    window: int
    stride: int
    crossfade_samples: int


class RubatoConfig(msgspec.Struct, frozen=True):
    """The top level of `config.json`."""

    codec_encoder: EncoderConfig
    codec_decoder: DecoderConfig
    firing: FiringConfig
    inference: InferenceConfig = InferenceConfig()
    semantic_model: str | None = None
    semantic_layer_index: Size = 16
    sr: Literal[16_000] | None = None
    output_sr: int | None = None

    def __post_init__(self) -> None:
        _check_value(
            (self.output_sr or RUBATO.input_rate) == self.output_rate,
            f"output_sr must be {self.output_rate}",
            self.output_sr,
        )

    @property
    def output_rate(self) -> int:
        """The sample rate that the decoder's sizes imply."""
        decoder = self.codec_decoder
        return RUBATO.grid * decoder.upsampler_factors[0] * decoder.output_hop_length

    @property
    def decode_windows(self) -> DecodeWindowConfig | None:
        """The windows in which long audio is decoded, or None if windowing is disabled."""
        inference = self.inference
        if inference.decode_window_frames is None:
            return None
        crossfade_samples = round(inference.decode_crossfade_ms * self.output_rate / 1000)
        return DecodeWindowConfig(
            window=inference.decode_window_frames,
            stride=inference.stride_frames,
            crossfade_samples=crossfade_samples,
        )


def parse_rubato_config(config: dict[str, Any], source: str) -> RubatoConfig:
    """Validate the parsed `config.json` of `source`, or raise `ModelError`."""
    if config.get("inference", {}) is None:
        config = config | {"inference": {}}
    return convert_model_config(config, RubatoConfig, source)
