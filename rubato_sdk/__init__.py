"""Speech to an exactly budgeted token stream for language models, and back."""

from typing import TYPE_CHECKING

from rubato_sdk.lazy import make_lazy_exports

if TYPE_CHECKING:
    from rubato_sdk.budget import Budget as Budget
    from rubato_sdk.codecs.checkpoint import save_codec_model as save_codec_model
    from rubato_sdk.codecs.registry import load_codec_model as load_codec_model
    from rubato_sdk.detokenizer import Detokenizer as Detokenizer
    from rubato_sdk.errors import InputError as InputError
    from rubato_sdk.errors import ModelError as ModelError
    from rubato_sdk.errors import PoolError as PoolError
    from rubato_sdk.errors import PoolFullError as PoolFullError
    from rubato_sdk.errors import RubatoError as RubatoError
    from rubato_sdk.events import Events as Events
    from rubato_sdk.rfwave.vocoder import Vocoder as Vocoder
    from rubato_sdk.runtime.process import configure_process as configure_process
    from rubato_sdk.spec import CodecSpec as CodecSpec
    from rubato_sdk.streaming.encode_stream import EncodeStream as EncodeStream
    from rubato_sdk.streaming.pool import Pool as Pool
    from rubato_sdk.streaming.pool import PooledStream as PooledStream
    from rubato_sdk.streaming.stream import Stream as Stream
    from rubato_sdk.tokenizer import Tokenizer as Tokenizer
    from rubato_sdk.tokens.vocabulary import Vocabulary as Vocabulary
else:
    __all__, _get_export = make_lazy_exports(
        __name__,
        Budget="budget",
        CodecSpec="spec",
        Detokenizer="detokenizer",
        EncodeStream="streaming.encode_stream",
        Events="events",
        InputError="errors",
        ModelError="errors",
        Pool="streaming.pool",
        PoolError="errors",
        PoolFullError="errors",
        PooledStream="streaming.pool",
        RubatoError="errors",
        Stream="streaming.stream",
        Tokenizer="tokenizer",
        Vocabulary="tokens.vocabulary",
        Vocoder="rfwave.vocoder",
        configure_process="runtime.process",
        load_codec_model="codecs.registry",
        save_codec_model="codecs.checkpoint",
    )

    def __getattr__(name: str) -> object:
        if name != "__version__":
            return _get_export(name)
        from importlib.metadata import version

        return version("rubato-sdk")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
