"""Resolves the name that `from_pretrained` takes to a codec and its settings."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rubato_sdk.config.hub import convert_model_config, read_model_config
from rubato_sdk.config.records import (
    CONFIG_KEY,
    CORPUS_FILE,
    VOCABULARY_FILE,
    CorpusRecord,
    VocabularyRecord,
)
from rubato_sdk.errors import InputError, ModelError
from rubato_sdk.io import storage
from rubato_sdk.io.files import PathLike
from rubato_sdk.spec import BUILT_IN, DEFAULT_DEPTH, MIMI, RUBATO, CodecSpec, Size


class PretrainedSettings(NamedTuple):
    """The defaults that a name implies. Only a corpus records `placement` and `dtype`."""

    codec: CodecSpec
    depth: int
    rate: float
    offset: int = 0
    placement: str | None = None
    dtype: str | None = None


class _QuantizerConfig(msgspec.Struct):
    num_quantizers: Size | None = None
    codebook_size: Size | None = None


class _RubatoDecoderConfig(msgspec.Struct):
    quantizer: _QuantizerConfig = msgspec.field(default_factory=_QuantizerConfig)


class _RubatoFiringConfig(msgspec.Struct):
    target_ratio: float = RUBATO.default_event_rate / RUBATO.grid
    mode: str | None = None

    def __post_init__(self) -> None:
        RUBATO.validate_event_rate(self.target_ratio * RUBATO.grid)


class _RubatoConfig(msgspec.Struct):
    codec_decoder: _RubatoDecoderConfig
    firing: _RubatoFiringConfig = msgspec.field(default_factory=_RubatoFiringConfig)
    output_sr: Size | None = None


def resolve_pretrained(name: PathLike, revision: str | None = None) -> PretrainedSettings:
    """Resolve a built-in codec, a hub id, a model directory, a saved vocabulary or a corpus.

    `CODEC:SOURCE` is a built-in codec with the weights in the directory or hub repository `SOURCE`.
    `revision` is the hub revision of `name`, or else of the codec that saved settings refer to.

    Raises:
        ModelError: `name` can't be found or downloaded, or is not a supported model.
        InputError: The saved settings are invalid, or `revision` is given for local weights.
    """
    if isinstance(name, str) and name in BUILT_IN:
        spec = BUILT_IN[name]
        if revision not in (None, spec.revision):
            spec = replace(spec, identity=None, encoder_identity=None, revision=revision)
        return _get_default_settings(spec)
    codec_name, _, source = str(name).partition(":")
    if codec_name in BUILT_IN and source:
        source = _resolve_source(source)
        spec = parse_codec_spec(read_model_config(source, revision), source, codec_name)
        return _get_default_settings(replace(spec, revision=revision))
    if Path(name, VOCABULARY_FILE).is_file():
        return _get_saved_settings(VocabularyRecord.read(Path(name, VOCABULARY_FILE)), revision)
    if record := find_corpus_record(name):
        settings = _get_saved_settings(record, revision)
        return settings._replace(placement=record.placement, dtype=record.dtype)
    source = _resolve_source(name)
    config = read_model_config(source, revision)
    if CONFIG_KEY in config:
        saved_record = VocabularyRecord.from_dict(config[CONFIG_KEY], f"{CONFIG_KEY} in {source}")
        return _get_saved_settings(saved_record, revision if Path(source).is_dir() else None)
    return _get_default_settings(replace(parse_codec_spec(config, source), revision=revision))


def find_corpus_record(directory: PathLike) -> CorpusRecord | None:
    """Return the settings of the corpus in `directory`, or None if there is no corpus."""
    location = storage.join(storage.resolve_location(directory), CORPUS_FILE)
    return CorpusRecord.read(location) if storage.exists(location) else None


def parse_codec_spec(config: dict[str, Any], source: str, name: str | None = None) -> CodecSpec:
    """Return the spec, without identities, of the checkpoint whose `config.json` is `config`.

    `name` selects among the codecs that share the checkpoint's architecture.

    Raises:
        ModelError: `config` is not that of a supported codec, or of the architecture of `name`.
    """
    if config.get("model_type") == "mimi":
        spec = MIMI
        quantizer = convert_model_config(config, _QuantizerConfig, source)
    elif "codec_decoder" in config:
        rubato_config = convert_model_config(config, _RubatoConfig, source)
        quantizer = rubato_config.codec_decoder.quantizer
        spec = replace(
            RUBATO,
            output_rate=rubato_config.output_sr or RUBATO.input_rate,
            default_event_rate=rubato_config.firing.target_ratio * RUBATO.grid,
        )
        if rubato_config.firing.mode == "stride":
            spec = replace(spec, default_placement="uniform")
    else:
        raise ModelError(
            f"{source} contains neither a known codec nor saved settings; a language model must "
            "be extended first"
        )
    if name is not None and name != spec.name:
        if BUILT_IN[name].architecture != spec.architecture:
            raise ModelError(f"{source} is a {spec.architecture} model, which {name} can't load")
        spec = BUILT_IN[name]
    return replace(
        spec,
        revision=None,
        identity=None,
        encoder_identity=None,
        source=source,
        max_depth=quantizer.num_quantizers or spec.max_depth,
        codebook_size=quantizer.codebook_size or spec.codebook_size,
    )


def _resolve_source(name: PathLike) -> str:
    return str(Path(name).resolve() if Path(name).is_dir() else name)


def _get_default_settings(spec: CodecSpec) -> PretrainedSettings:
    return PretrainedSettings(spec, min(DEFAULT_DEPTH, spec.max_depth), spec.default_event_rate)


def _get_saved_settings(record: VocabularyRecord, revision: str | None) -> PretrainedSettings:
    spec = record.to_spec()
    if revision is not None:  # loading checks the weights of that revision against the identities
        if Path(spec.source).is_dir():
            raise InputError(f"revision={revision!r} does not apply to the directory {spec.source}")
        spec = replace(spec, revision=revision)
    return PretrainedSettings(spec, record.depth, record.rate, record.offset)
