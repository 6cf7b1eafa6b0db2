"""Real llama.cpp and vLLM servers on loopback, and a small model for them."""

import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import closing, suppress

import httpx2
import pytest
import torch
from tokenizers import models

from helpers.small_lm import make_byte_tokenizer, make_small_model
from helpers.support import ROOT, wait_until
from rubato_sdk import Events, Vocabulary
from rubato_sdk.lm import Prompter, extend
from rubato_sdk.lm.lora import add_lora, load_causal_model, save_adapter

API_KEY = "upstream-test-key"
CONTEXT_LENGTH = 512
_VLLM_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # otherwise vLLM disables Triton, which has no active driver
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests" / "helpers")]),
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}


def save_upstream_model(directory, codec, **options):
    """Save a small extended model that both engines can load, and return it.

    It prefers the text ids that a grammar alone can't exclude: the stop token, and the tokens that
    spell a speech token. It samples the end marker after about ten events.
    """
    tokenizer = make_byte_tokenizer()
    # llama.cpp requires a merge. With this one, text tokens can spell a speech token in two ways.
    vocab = tokenizer.get_vocab()
    tokenizer.backend_tokenizer.model = models.BPE(vocab | {"<|": len(vocab)}, [("<", "|")])
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    model = make_small_model(
        len(tokenizer), max_position_embeddings=CONTEXT_LENGTH, **sizes | options
    )
    vocabulary = extend(tokenizer, model, Vocabulary.from_pretrained(codec, depth=2))
    with torch.no_grad():  # channel 0 becomes a constant, which acts as an output bias
        model.model.embed_tokens.weight[:, 0] = 3
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.mul_(0.1)[0] = 0
            layer.mlp.down_proj.weight.mul_(0.1)[0] = 0
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(["</s>", "<", "<|"]), 0] = 8
        model.lm_head.weight[vocabulary.end_id, 0] = 1.2
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)
    return model


def save_random_adapter(base_directory, directory):
    """Save a LoRA adapter of an extended model, and return the adapted model."""
    prompter = Prompter.from_pretrained(base_directory)
    model = load_causal_model(base_directory)
    adapter_model = add_lora(model, [prompter.vocabulary.start_id], rank=2)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.01)
    save_adapter(adapter_model, directory)
    prompter.text_tokenizer.save_pretrained(directory)
    prompter.vocabulary.save(directory)
    return model.eval()


class ServerProcess:
    """A server in its own process group, which can be killed and started again on its port."""

    def __init__(self, command, log_path, environment=None, start_timeout=60):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.log_path = log_path
        self._command = [*command, "--host", "127.0.0.1", "--port", port, "--api-key", API_KEY]
        self._environment = os.environ | (environment or {})
        self._start_timeout = start_timeout
        self._process = None
        self.client = httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {API_KEY}"},
            timeout=120,
            trust_env=False,
        )

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()

    def start(self):
        with self.log_path.open("ab") as log:
            self._process = subprocess.Popen(
                list(map(str, self._command)),
                env=self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(self._is_healthy, self._start_timeout)

    def send_signal(self, signal_number):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal_number)

    def kill(self):
        if self._process is not None:
            self.send_signal(signal.SIGKILL)
            self._process.wait()
            self._process = None

    def _is_healthy(self):
        try:
            self._process.wait(0.1)
        except subprocess.TimeoutExpired:
            with suppress(httpx2.TransportError):
                return self.client.get("/health").status_code == 200
            return False
        raise AssertionError(self.log_path.read_text()[-4000:])


def make_llama_server(gguf_path, *options, slot_count=2, context_length=CONTEXT_LENGTH):
    """Return a `llama-server` for `gguf_path`. The program is `$RUBATO_LLAMA_SERVER` or on PATH."""
    program = os.environ.get("RUBATO_LLAMA_SERVER") or shutil.which("llama-server")
    if not program:
        pytest.skip("install llama-server, or set RUBATO_LLAMA_SERVER to its path")
    command = [program, "--model", gguf_path, "--threads", 1, "--no-warmup", "--metrics"]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command += ["--parallel", slot_count, "--ctx-size", slot_count * context_length, *options]
    return ServerProcess(command, gguf_path.with_suffix(".log"))


def make_vllm_server(directory, *options):
    """Return vLLM's server for `directory`. `$RUBATO_VLLM` is the `vllm` of its own environment."""
    if not (program := os.environ.get("RUBATO_VLLM")):
        pytest.skip("set RUBATO_VLLM to the vllm command of a separate environment")
    command = [program, "serve", directory, "--dtype", "float32", "--max-num-seqs", 4]
    command += ["--enforce-eager", "--compilation-config", json.dumps({"custom_ops": ["none"]})]
    command += ["--distributed-executor-backend", "uni", "--worker-cls", "vllm_cpu_worker.Worker"]
    return ServerProcess([*command, *options], directory / "vllm.log", _VLLM_ENVIRONMENT, 900)


def run_segments(backend, *segments):
    """Generate `segments` in one batch. Return each one's events, or None, and its error."""
    parts = [[] for _ in segments]
    errors = {}
    with closing(backend.create_batch(len(segments))) as batch:
        for key, segment in enumerate(segments):
            batch.add_segment(key, backend.prepare_segment(segment))
        while len(errors) < len(segments):
            for update in batch.run_step(list(range(len(segments)))):
                if update.events is not None:
                    parts[update.key].append(update.events)
                if update.is_last:
                    errors[update.key] = update.error
    return [(Events.join(part) if part else None, errors[key]) for key, part in enumerate(parts)]
