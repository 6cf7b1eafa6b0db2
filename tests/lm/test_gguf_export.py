"""The GGUF writer. llama.cpp's log-probabilities are compared with those of transformers."""

import pytest
import torch
from helpers.upstream_servers import make_llama_server, save_random_adapter, save_upstream_model
from typer.testing import CliRunner

from rubato_sdk.cli import app
from rubato_sdk.errors import InputError
from rubato_sdk.lm.gguf_export import export_gguf


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "is_tied", "tolerance"), [("float32", False, 1e-3), ("float16", True, 0.1)]
)
def test_llama_cpp_computes_the_logits_of_transformers(
    tiny_mimi, tmp_path, dtype, is_tied, tolerance
):
    directory = tmp_path / "base"
    model = save_upstream_model(
        directory,
        f"mimi:{tiny_mimi}",
        num_hidden_layers=2,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        tie_word_embeddings=is_tied,
    )
    if not is_tied:
        model = save_random_adapter(directory, tmp_path / "adapter")
        directory = tmp_path / "adapter"
    path = tmp_path / "model.gguf"
    result = CliRunner().invoke(app, ["export-gguf", str(directory), str(path), "--dtype", dtype])
    assert result.exit_code == 0, result.exception
    ids = torch.randint(40, 400, (1, 60), generator=torch.Generator().manual_seed(0))
    expected = model(ids).logits[0, -1].log_softmax(0).detach()
    body = {"prompt": ids[0].tolist(), "n_predict": 1, "n_probs": 100, "grammar": "root ::= [a-z]"}
    with make_llama_server(path) as server:
        reply = server.client.post("/completion", json=body).json()
    candidates = reply["completion_probabilities"][0]["top_logprobs"]
    assert len(candidates) == 100
    actual = torch.tensor([candidate["logprob"] for candidate in candidates])
    errors = actual - expected[[candidate["id"] for candidate in candidates]]
    assert errors.abs().max() < tolerance


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_bias": True}, "attention_bias must be False"),
        ({"hidden_act": "gelu"}, "hidden_act must be 'silu'"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_type must be"),
    ],
)
def test_an_unsupported_model_is_refused_and_writes_nothing(tiny_mimi, tmp_path, options, message):
    save_upstream_model(tmp_path / "model", f"mimi:{tiny_mimi}", **options)
    with pytest.raises(InputError, match=f"{message}.*convert_hf_to_gguf"):
        export_gguf(tmp_path / "model", tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
