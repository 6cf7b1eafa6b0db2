"""Language models on events: vocabulary extension, training data and constrained generation."""

from typing import TYPE_CHECKING

from rubato_sdk.lazy import make_lazy_exports

if TYPE_CHECKING:
    from rubato_sdk.lm.corpus_view import CorpusView as CorpusView
    from rubato_sdk.lm.dataset import TrainingRows as TrainingRows
    from rubato_sdk.lm.extension import extend as extend
    from rubato_sdk.lm.generation import AudioStreamer as AudioStreamer
    from rubato_sdk.lm.generation import generation_options as generation_options
    from rubato_sdk.lm.generation import stream_speech as stream_speech
    from rubato_sdk.lm.loading import load_language_model as load_language_model
    from rubato_sdk.lm.loading import merge_lora as merge_lora
    from rubato_sdk.lm.logits_processor import Grammar as Grammar
    from rubato_sdk.lm.prompts import Prompter as Prompter
    from rubato_sdk.lm.replies import Reply as Reply
    from rubato_sdk.lm.replies import continue_speech as continue_speech
    from rubato_sdk.lm.replies import generate_reply as generate_reply
    from rubato_sdk.lm.replies import stream_reply as stream_reply
    from rubato_sdk.lm.replies import transcribe as transcribe
    from rubato_sdk.lm.report import TimingReport as TimingReport
    from rubato_sdk.lm.report import timing_report as timing_report
    from rubato_sdk.lm.sampling import SamplingSettings as SamplingSettings
    from rubato_sdk.lm.stacked_model import StackedModel as StackedModel
    from rubato_sdk.lm.truncation import TruncationWarning as TruncationWarning
    from rubato_sdk.lm.truncation import reaches_max_seconds as reaches_max_seconds
else:
    __all__, __getattr__ = make_lazy_exports(
        __name__,
        AudioStreamer="generation",
        CorpusView="corpus_view",
        Grammar="logits_processor",
        Prompter="prompts",
        Reply="replies",
        SamplingSettings="sampling",
        StackedModel="stacked_model",
        TimingReport="report",
        TrainingRows="dataset",
        TruncationWarning="truncation",
        continue_speech="replies",
        extend="extension",
        generate_reply="replies",
        generation_options="generation",
        load_language_model="loading",
        merge_lora="loading",
        reaches_max_seconds="truncation",
        stream_reply="replies",
        stream_speech="generation",
        timing_report="report",
        transcribe="replies",
    )
