import pytest
import torch
from helpers.codec_training import make_training_source


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return make_training_source(tmp_path_factory.mktemp("codec-source"))


@pytest.fixture(scope="session")
def tiny_wav2vec2(tmp_path_factory):
    """The directory of a seeded model with XLS-R's architecture."""
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    directory = tmp_path_factory.mktemp("tiny-wav2vec2")
    torch.manual_seed(0)
    config = Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[4] * 7,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
    )
    Wav2Vec2Model(config).save_pretrained(directory)
    return directory
