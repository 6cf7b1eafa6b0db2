import numpy as np
import pytest
import torch
from helpers.support import make_speech

from rubato_sdk import Detokenizer, Tokenizer, Vocoder

pytestmark = pytest.mark.slow


@pytest.fixture
def traced_graphs(monkeypatch):
    """Trace with `fullgraph=True`, so that a graph break raises, and generate no code."""
    graphs = []
    compile_function = torch.compile

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    def trace_function(function, **options):
        return compile_function(function, **options, fullgraph=True, backend=record_graph)

    monkeypatch.setattr(torch, "compile", trace_function)
    yield graphs
    torch.compiler.reset()


def test_seanet_has_no_graph_break(traced_graphs, tiny_mimi):
    source = f"mimi-warp:{tiny_mimi}"
    audio = make_speech(0.8)
    events = Tokenizer.from_pretrained(source).encode(audio, 24_000)
    assert Tokenizer.from_pretrained(source, compile=True).encode(audio, 24_000) == events
    encoder_graph_count = len(traced_graphs)
    actual = Detokenizer.from_pretrained(source, compile=True).decode(events)
    np.testing.assert_allclose(
        actual, Detokenizer.from_pretrained(source).decode(events), atol=1e-5
    )
    assert 0 < encoder_graph_count < len(traced_graphs)


def test_anti_aliased_snake_has_no_graph_break(traced_graphs, tiny_rubato):
    audio = make_speech(0.5)
    expected = Tokenizer.from_pretrained(tiny_rubato).encode(audio, 24_000)
    assert Tokenizer.from_pretrained(tiny_rubato, compile=True).encode(audio, 24_000) == expected
    assert traced_graphs


def test_convnext_has_no_graph_break(traced_graphs):
    audio = make_speech(0.5)
    expected = Vocoder.from_pretrained().resynthesize(audio, 24_000)
    actual = Vocoder.from_pretrained(compile=True).resynthesize(audio, 24_000)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert traced_graphs
