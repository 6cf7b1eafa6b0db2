import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers.stacked_lm import make_speech_model
from helpers.support import SAMPLE
from torch import nn

from rubato_sdk import Detokenizer, InputError, Tokenizer
from rubato_sdk.lm.step_optimization import optimize_speech_steps
from rubato_sdk.runtime.capabilities import has_onednn_kernels
from rubato_sdk.runtime.quantization import Int8Linear

pytestmark = pytest.mark.skipif(not has_onednn_kernels(), reason="int8 needs an x86 CPU")


def compute_snr(expected, actual):
    expected, actual = np.float64(expected), np.float64(actual)
    return 10 * np.log10(np.square(expected).sum() / np.square(expected - actual).sum())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_linear_approximates_the_layer_at_any_input_scale(dtype):
    torch.manual_seed(0)
    layer = nn.Linear(96, 40, bias=False)
    x = torch.randn(2, 5, 96) * torch.logspace(-6, 4, 5)[:, None]
    with torch.no_grad():
        expected = layer(x)
        actual = Int8Linear(layer)(x.to(dtype))
    assert actual.dtype == dtype
    for index in range(5):
        assert compute_snr(expected[:, index], actual[:, index].float()) > 33


def test_int8_linear_is_independent_of_the_batch_and_maps_zeros_to_the_bias():
    torch.manual_seed(0)
    layer = nn.Linear(64, 32)
    quantized = Int8Linear(layer)
    x = torch.cat([torch.randn(1, 64), 1000 * torch.randn(6, 64), torch.zeros(1, 64)])
    output = quantized(x)
    torch.testing.assert_close(output[:1], quantized(x[:1]), rtol=0, atol=0)
    torch.testing.assert_close(output[-1], layer.bias.detach())


@pytest.mark.slow
def test_int8_linear_does_not_saturate_without_vnni(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    script = (
        "import torch; from rubato_sdk.runtime import quantization as q;"
        "q.has_int8_dot_product = lambda: False;"
        "layer = torch.nn.Linear(64, 16, bias=False); torch.nn.init.ones_(layer.weight);"
        "print(q.Int8Linear(layer)(torch.ones(4, 64)).mean().item())"
    )
    output = subprocess.check_output([sys.executable, "-c", script])
    assert float(output) == pytest.approx(64, rel=1e-4)


def test_int8_decoder_matches_float32_at_once_and_streamed():
    events = Tokenizer.from_pretrained("mimi-warp").encode(SAMPLE)[:20]
    expected = Detokenizer.from_pretrained("mimi-warp").decode(events)
    detokenizer = Detokenizer.from_pretrained("mimi-warp", dtype="auto")
    assert detokenizer.runtime.is_quantized
    stream = detokenizer.stream()
    chunks = [stream.push(events[index : index + 1]) for index in range(len(events))]
    assert compute_snr(expected, detokenizer.decode(events)) > 22
    assert compute_snr(expected, np.concatenate([*chunks, stream.finish()])) > 22


def test_tokenizer_rejects_int8():
    with pytest.raises(InputError, match="dtype must be one of float32, bfloat16, float16, not"):
        Tokenizer.from_pretrained(dtype="int8")


def test_int8_language_model_approximates_float32():
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "initializer_range": 0.02}
    model, prompter = make_speech_model("flat", **sizes)
    input_ids = prompter("Hello there.")["input_ids"]
    with torch.inference_mode():
        expected = model.model(input_ids).last_hidden_state
        optimize_speech_steps(model, prompter.vocabulary, quantize=True)
        actual = model.model(input_ids).last_hidden_state
    assert isinstance(model.model.layers[0].mlp.up_proj, Int8Linear)
    assert compute_snr(expected, actual) > 25
