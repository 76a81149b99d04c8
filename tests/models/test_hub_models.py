"""Tiny transformers models, saved by transformers and compared with its own loading."""

from collections import Counter

import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file

from lowmem_ckpt import CheckpointMismatchError, load_model, plan_placement
from tests.models.test_placement import device_of
from tests.support import MIB, assert_same

IDS = torch.tensor([[3, 1, 4, 1]])
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 16}


def gpt2():
    config = transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes},
        **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=16,
        d_model=8,
        num_mel_bins=4,
        max_source_positions=5,
        begin_suppress_tokens=None,
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def neox():
    """transformers saves this one's head under another name than it has."""
    config = transformers.GPTNeoXConfig(**SIZES, intermediate_size=8, rotary_pct=1.0)
    return transformers.GPTNeoXForCausalLM(config).eval()


def empty_like(model, kind=None):
    with init_empty_weights():
        return (kind or type(model))(model.config).eval()


def edit(folder, change):
    state = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    save_file(change(state), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
@pytest.mark.parametrize("build", [gpt2, whisper, neox])
def test_outputs_equal_those_of_transformers(tmp_path, build, shard_size):
    source = build()
    source.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "2KB")
    model, theirs = empty_like(source), type(source).from_pretrained(tmp_path)
    assert load_model(model, tmp_path) == ([], [])
    assert_same(model.state_dict(), theirs.state_dict())
    assert len(list(model.parameters())) == len(list(theirs.parameters()))
    inputs = {"input_ids": IDS}
    if build is whisper:
        inputs = {"input_features": torch.randn(1, 4, 10), "decoder_input_ids": IDS}
    torch.testing.assert_close(model(**inputs).logits, theirs(**inputs).logits)


def test_a_tie_that_a_cast_has_broken_is_restored(tmp_path):
    source = gpt2()
    source.save_pretrained(tmp_path)
    for model in (empty_like(source).half(), empty_like(source).half().to_empty(device="cpu")):
        assert model.lm_head.weight is not model.transformer.wte.weight
        load_model(model, tmp_path)
        assert model.lm_head.weight is model.transformer.wte.weight
        assert torch.equal(model.lm_head.weight, source.lm_head.weight.half())


def test_a_head_that_was_trained_apart_is_untied_as_transformers_does(tmp_path):
    source = gpt2()
    source.save_pretrained(tmp_path)
    edit(tmp_path, lambda state: state | {"lm_head.weight": torch.randn(16, 8)})
    for model in (empty_like(source), gpt2()):
        load_model(model, tmp_path)
        assert_same(model.state_dict(), type(source).from_pretrained(tmp_path).state_dict())


def test_the_base_models_prefix_and_stale_masks_as_in_the_real_gpt2(tmp_path):
    source = gpt2()
    source.transformer.save_pretrained(tmp_path / "base")
    edit(tmp_path / "base", lambda state: state | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    source.save_pretrained(tmp_path / "whole")
    whole, base = empty_like(source), empty_like(source.transformer)
    assert load_model(whole, tmp_path / "base") == load_model(base, tmp_path / "whole") == ([], [])
    assert_same(whole.state_dict(), source.state_dict())
    assert_same(base.state_dict(), source.transformer.state_dict())


def test_keys_that_the_model_excuses(tmp_path):
    source = neox()
    source.save_pretrained(tmp_path)
    stale = {"gpt_neox.layers.0.attention.rotary_emb.inv_freq": torch.ones(2)}
    edit(tmp_path, lambda state: {k: v for k, v in state.items() if "final" not in k} | stale)
    model = neox()
    model._keys_to_ignore_on_load_missing = {"final_layer_norm"}
    assert load_model(model, tmp_path) == ([], [])


def test_tensors_that_transformers_would_merge_are_refused(tmp_path):
    config = transformers.MixtralConfig(**SIZES, intermediate_size=8, num_key_value_heads=2)
    source = transformers.MixtralForCausalLM(config)
    source.save_pretrained(tmp_path)
    with pytest.raises(CheckpointMismatchError, match=r"(?s)experts.*merged.*from_pretrained"):
        load_model(empty_like(source), tmp_path, strict=False)
    torch.save(source.state_dict(), tmp_path / "file")
    model = empty_like(source)
    load_model(model, tmp_path / "file")
    assert_same(model.state_dict(), source.state_dict())


def test_layers_stay_whole_where_the_model_does_not_say_so():
    """WavLM's attention uses the weights of its projections without calling them."""
    config = transformers.WavLMConfig(
        **SIZES, intermediate_size=8, conv_dim=[2] * 7, num_conv_pos_embedding_groups=2
    )
    plan = plan_placement(transformers.WavLMModel(config), dict.fromkeys(range(8), "1MB"))
    assert {"encoder.layers.0", "encoder.layers.1"} <= plan.keys()


def test_gemma2_2b_uses_all_eight_devices():
    with init_empty_weights():
        model = transformers.Gemma2ForCausalLM(transformers.Gemma2Config()).bfloat16()
    plan = plan_placement(model, dict.fromkeys(range(8), "24GiB"))
    loads = Counter()
    for name, parameter in model.named_parameters():
        loads[device_of(plan, name)] += parameter.nbytes * (name != "lm_head.weight") / MIB
    assert int(loads.total()) == 4986
    assert plan["lm_head"] == plan["model.embed_tokens"] == 0 and loads[0] == 1125
    assert all(445 < loads[device] < 595 for device in range(1, 8))
    assert all(f"model.layers.{number}" in plan for number in range(26))
