"""Tiny models of many architectures, from transformers."""

import pytest
import torch

import fastclone
from tests.support.cases import TOKENS, tiny_lm
from tests.support.parity import same_copy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TINY = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = {**TINY, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
SEQ2SEQ = {
    "vocab_size": 32,
    "d_model": 16,
    "pad_token_id": 0,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")},
}
ARCHITECTURES = {
    "BertForMaskedLM": TINY,
    "AlbertModel": {**TINY, "embedding_size": 8},
    "DebertaV2Model": TINY,
    "GPT2LMHeadModel": {"vocab_size": 32, "n_embd": 16, "n_layer": 2, "n_head": 2},
    "LlamaForCausalLM": {**DECODER, "tie_word_embeddings": True},
    "Gemma2ForCausalLM": DECODER,
    "MixtralForCausalLM": {**DECODER, "num_local_experts": 2},
    "MambaForCausalLM": {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1},
    "T5ForConditionalGeneration": {"vocab_size": 32, "d_model": 8, "d_ff": 8, "num_layers": 1},
    "BartForConditionalGeneration": SEQ2SEQ,
    "WhisperModel": SEQ2SEQ,
    "ViTModel": {**TINY, "image_size": 8, "patch_size": 4},
    "SwinModel": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]},
    "ResNetModel": {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]},
    "CLIPModel": {"text_config": TINY, "vision_config": TINY, "projection_dim": 8},
    "Wav2Vec2Model": {**TINY, "conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 2},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name, native_calls):
    cls = getattr(pytest.importorskip("transformers"), name)
    model = cls(cls.config_class(**ARCHITECTURES[name]))
    with native_calls(1):
        same_copy(model, copiers=[fastclone.deepcopy])


def test_a_used_model_with_its_output_and_cache():
    model = tiny_lm()
    with torch.no_grad():
        output = model(TOKENS, use_cache=True, output_hidden_states=True)
        result, _ = same_copy([model, output])
        assert torch.equal(result(TOKENS).logits, output.logits)


def test_a_copy_is_saved_and_loaded_as_pretrained(tmp_path):
    model = tiny_lm()
    fastclone.deepcopy(model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
