"""The manual's examples run as they are written."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.small_lm import CHAT_TEMPLATE, make_byte_tokenizer, make_small_model
from helpers.support import ROOT, SAMPLE

from rubato_sdk.training.lm.options import LanguageModelOptions
from rubato_sdk.training.lm.train import prepare_training

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    (tmp_path / "demos").symlink_to(ROOT / "demos")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        *["README.md", "docs/api.md", "docs/codecs.md", "docs/vocoder.md", "docs/pool.md"],
        pytest.param("docs/live-encoding.md", marks=pytest.mark.slow),
        pytest.param("docs/tts.md", marks=pytest.mark.slow),
    ],
)
def test_python_examples(example_directory, name):
    scope = {}
    exec("\n".join(extract_examples(ROOT / name, "python")), scope)
    assert len(scope["events"]) > 0


@pytest.mark.slow
def test_corpus_and_language_model_examples(example_directory):
    Path("recordings").mkdir()
    shutil.copy(SAMPLE, "recordings/hello.flac")
    Path("recordings/hello.txt").write_text("Some sounds hurry past.")
    tokenizer = make_byte_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    for part in (tokenizer, make_small_model(max_position_embeddings=2048)):
        part.save_pretrained("base")
    scope = {}
    exec("\n".join(extract_examples(ROOT / "docs" / "corpora.md", "python")), scope)
    options = LanguageModelOptions(steps=1, sample_seconds=0)
    prepare_training("base", "tokens/", "my-lm/", options).train()
    blocks = extract_examples(ROOT / "docs" / "language-models.md", "python")
    code = "\n".join(blocks)
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "base"), scope)
    assert scope["events"].seconds == 2
    assert Path("hello.wav").exists()
    code = "\n".join(extract_examples(ROOT / "docs" / "lm-examples.md", "python"))
    scope = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "base"), scope)
    assert scope["reply"].parts
    assert len(scope["trainer"].train_dataset) == 1
    scope = {}
    code = "\n".join(extract_examples(ROOT / "docs" / "stacked.md", "python"))
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "base"), scope)
    assert scope["events"].seconds == 2


@pytest.mark.slow
def test_command_examples(example_directory):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = "\n".join(extract_examples(ROOT / "docs" / "cli.md", "sh"))
    shell = ["bash", "-eo", "pipefail", "-c", script]
    subprocess.run(shell, env=os.environ | {"PATH": path}, check=True)
    assert {"out.wav", "out.flac", "events.png"} <= {path.name for path in Path().iterdir()}


def test_reference_matches_the_docstrings():
    build_reference = runpy.run_path(str(ROOT / "docs" / "build_reference.py"))["build_reference"]
    actual = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert actual == build_reference(), "run python docs/build_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.M)
            assert anchor in [
                heading.lower().replace(",", "").replace(" ", "-") for heading in headings
            ]
