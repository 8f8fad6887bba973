"""Every model type and short name, against the model that transformers builds from the same `config.json`."""

import json

import pytest

from traincast.models.architecture import Attention
from traincast.models.counts import forward_flops, image_flops, parameter_count
from traincast.models.hugging_face import read_config
from traincast.models.model_types import MODEL_TYPES
from traincast.models.published import PUBLISHED
from traincast.models.wrappers import WRAPPERS
from traincast.workloads.load import load_workload

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.frameworks

SEQUENCE = 128
# Every type gets all of these, so that most are keys that it must ignore.
SMALL = {
    "hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 6, "num_attention_heads": 8, "vocab_size": 500,
    "num_key_value_heads": 2, "pad_token_id": 0, "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8,
    "num_experts_per_tok": 2, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 96, "n_group": 1,
    "topk_group": 1, "intermediate_size_mlp": 256, "kv_lora_rank": 32, "q_lora_rank": 48, "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24, "v_head_dim": 16, "index_n_heads": 4, "index_head_dim": 32, "index_topk": 32,
    "linear_key_head_dim": 16, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "mamba_n_heads": 8, "mamba_num_heads": 8, "mamba_head_dim": 16, "mamba_d_state": 16, "ssm_state_size": 16,
    "mamba_n_groups": 2, "mamba_chunk_size": 32, "moe_shared_expert_intermediate_size": 64, "global_head_dim": 32,
    "vocab_size_per_layer_input": 500, "hidden_size_per_layer_input": 16, "image_size": 64, "sliding_window": 32,
    "shared_intermediate_size": 64, "head_dim": 16, "use_cache": False,
}  # fmt: skip
OPTIONS = {
    "head_dim": 32, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "use_qk_norm": True,
    "use_sliding_window": True, "max_window_layers": 3, "first_k_dense_replace": 2, "decoder_sparse_step": 2,
    "mlp_only_layers": [3], "interleave_moe_layer_step": 2, "full_attention_interval": 3, "sliding_window_pattern": 2,
}  # fmt: skip
LATENT = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa")
NO_BIASES = {"attention_bias": False, "mlp_bias": False}
# Their classes need a wrapper for a head, or heads that share out the hidden size.
WRAPPED_ONLY = ("qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text")
EVEN_HEADS = ("olmoe", "gpt_neox", "gpt2", "bert", "vit")


def small(kind, options=False):
    keys = SMALL | (OPTIONS if options else {})
    if kind in LATENT:
        keys |= NO_BIASES | {"num_key_value_heads": 8, "head_dim": 16}
    if kind in EVEN_HEADS:
        keys |= {"head_dim": 16}
    return {"model_type": kind} | keys | ({"mlp_bias": False} if kind == "nemotron_h" else {})


ALTERNATING = ["sliding_attention", "full_attention"] * 3
OWN_OPTIONS = [
    small("deepseek_v2") | {"q_lora_rank": None},
    small("glm_moe_dsa") | {"index_topk_freq": 3, "mlp_layer_types": ["sparse", "dense"] * 3},
    small("glm_moe_dsa") | {"index_topk_pattern": "FSSFSS"},
    small("llama") | {"num_key_value_heads": None, "head_dim": None},
    small("llama4_text") | {"moe_layers": [1, 4], "no_rope_layers": [], "attention_chunk_size": None},
    small("mistral") | {"layer_types": ALTERNATING},
    small("gemma4_text") | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    small("gemma4_text") | {"hidden_size_per_layer_input": 0},
    small("gemma4_text") | {"enable_moe_block": True, "top_k_experts": 2, "per_layer_config": {"5": {"head_dim": 64}}},
    small("gemma4_text")
    | {"layer_types": ALTERNATING, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    small("granitemoehybrid") | {"layer_types": ["mamba", "mamba", "attention"] * 2, "mamba_proj_bias": True},
    small("granitemoehybrid") | {"layer_types": ["mamba", "attention"] * 3, "num_local_experts": 0},
    small("nemotron_h") | {"hybrid_override_pattern": "M-M*-M", "mlp_bias": True, "mamba_conv_bias": False},
    small("nemotron_h") | {"layers_block_type": ["mamba", "moe", "attention", "moe"], "moe_latent_size": 64},
]  # fmt: skip
TEXT = [kind for kind in MODEL_TYPES if kind not in WRAPPED_ONLY]
CONFIGS = [small(kind, options) for kind in TEXT for options in (False, True)] + OWN_OPTIONS


def both(folder, keys, **options):
    """Return the model as traincast reads it, and as transformers builds it."""
    (folder / "config.json").write_text(json.dumps(keys))
    config = transformers.AutoConfig.from_pretrained(folder)
    heads = {"bert": "PreTraining", "vit": "ImageClassification"} | dict.fromkeys(WRAPPERS, "ImageTextToText")
    if config.architectures:
        return read_config(folder), getattr(transformers, config.architectures[0])._from_config(config, **options)
    auto = getattr(transformers, f"AutoModelFor{heads.get(config.model_type, 'CausalLM')}")
    return read_config(folder), auto.from_config(config, **options)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def counted_flops(run):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def assert_same_parameters(folder, keys):
    with torch.device("meta"):
        ours, theirs = both(folder, keys)
    assert parameter_count(ours) == size(theirs)
    return ours, theirs


@pytest.mark.parametrize("keys", CONFIGS, ids=lambda keys: keys["model_type"])
def test_parameters_and_flops_are_those_of_the_model_that_transformers_builds(tmp_path, keys):
    # On the CPU, as routing depends on values; eager kernels, as the counter sees inside no others.
    ours, theirs = both(tmp_path, keys, attn_implementation="eager", experts_implementation="eager")
    assert parameter_count(ours) == size(theirs)
    is_vit = ours.family == "vit"
    sample = torch.zeros(1, 3, 64, 64) if is_vit else torch.arange(SEQUENCE)[None]
    flops = counted_flops(lambda: theirs.eval()(sample))
    if keys["model_type"] == "llama4_text":  # transformers runs every expert on every token, and drops the results
        routed = [layer.mlp for layer in ours.layers if hasattr(layer.mlp, "top_k")]
        flops -= sum(SEQUENCE * 2 * 3 * ours.hidden * one.ffn * (one.count - one.top_k) for one in routed)
    assert forward_flops(ours, ours.sequence if is_vit else SEQUENCE, masked_scores=True) == pytest.approx(
        flops, rel=0.02
    )


@pytest.mark.parametrize("keys", CONFIGS, ids=lambda keys: keys["model_type"])
def test_windows_are_in_the_layers_that_transformers_gives_them(tmp_path, keys):
    (tmp_path / "config.json").write_text(json.dumps(keys))
    config, ours = transformers.AutoConfig.from_pretrained(tmp_path), read_config(tmp_path)
    declared = type(config).__dataclass_fields__
    everywhere = "sliding_attention" if "sliding_window" in declared else "full_attention"
    kinds = getattr(config, "layer_types", None) or [everywhere] * config.num_hidden_layers
    reach = {
        "sliding_attention": "sliding_window",
        "chunked_attention": "attention_chunk_size",
        "indexed_attention": "index_topk",
    }
    theirs = [(getattr(config, reach[kind]) or 0) if kind in reach else 0 for kind in kinds]
    assert [layer.mixer.window if isinstance(layer.mixer, Attention) else 0 for layer in ours.layers] == theirs


@pytest.mark.parametrize("kind", [*TEXT, *WRAPPERS])
def test_missing_keys_have_transformers_defaults_and_its_own_file_reads_the_same(tmp_path, kind):
    keys = {"model_type": kind} | ({"num_experts_per_tok": 2} if kind == "deepseek_v2" else {})  # it has no default
    if kind == "ministral":
        keys["head_dim"] = 128  # nor has this
    if kind.startswith("gemma4") and kind in WRAPPERS:
        keys |= {"vision_config": {}, "audio_config": {}}
    ours, theirs = assert_same_parameters(tmp_path, keys)
    theirs.config.save_pretrained(tmp_path)
    assert read_config(tmp_path).layers == ours.layers
    assert parameter_count(read_config(tmp_path)) == size(theirs)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_short_name_has_the_parameters_of_its_config(tmp_path, name):
    ours, _ = assert_same_parameters(tmp_path, PUBLISHED[name].config)
    assert ours == PUBLISHED[name].architecture


VISION = {
    "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 8,
    "num_key_value_heads": 4, "head_dim": 16, "image_size": 64, "out_hidden_size": 128, "vision_use_head": False,
    "projector_input_dim": 96, "projector_output_dim": 96, "vision_output_dim": 96, "window_size": 32,
    "fullatt_block_indexes": [1], "deepstack_visual_indexes": [0], "pooling_kernel_size": 2, "pos_emb_height": 8,
    "pos_emb_width": 8, "num_position_embeddings": 64, "position_embedding_size": 16,
}  # fmt: skip


def wrapped(kind):
    outer = {"model_type": kind, "mm_tokens_per_image": 16, "projection_hidden_size": 64, "projection_dim": 128}
    return outer | {"text_config": small(WRAPPERS[kind].text), "vision_config": VISION}


def image_inputs(kind):
    """Return the arguments for one image of 8 x 8 patches."""
    grid, whole = torch.tensor([[1, 8, 8]]), {"pixel_values": torch.zeros(1, 3, 64, 64)}
    if kind.startswith("qwen"):
        return {"pixel_values": torch.zeros(64, 2 * 3 * 64), "image_grid_thw": grid}
    places = torch.cartesian_prod(torch.arange(8), torch.arange(8))[None]
    return {
        "gemma4": {"pixel_values": torch.zeros(1, 64, 3 * 64), "image_position_ids": places},
        "kimi_k25": {"pixel_values": torch.zeros(64, 3, 8, 8), "image_grid_thw": grid},
        "mistral3": whole | {"image_sizes": torch.tensor([[64, 64]])},
        "llama4": whole | {"vision_feature_select_strategy": "default"},
    }.get(kind, whole)


@pytest.mark.parametrize("kind", [kind for kind in WRAPPERS if kind != "gemma4_unified"])  # which has no encoder
def test_a_vision_tower_has_transformers_parameters_and_flops(tmp_path, kind):
    ours, theirs = both(tmp_path, wrapped(kind), attn_implementation="eager", experts_implementation="eager")
    assert parameter_count(ours) == size(theirs)
    model = theirs if hasattr(theirs, "get_image_features") else theirs.model
    flops = counted_flops(lambda: model.get_image_features(**image_inputs(kind)))
    assert image_flops(ours.vision, 64) == pytest.approx(flops, rel=0.02)


HEADS = {
    "llama": "LlamaModel LlamaForSequenceClassification LlamaForTokenClassification LlamaForQuestionAnswering",
    "qwen3": "Qwen3ForCausalLM Qwen3ForSequenceClassification",
    "gpt2": "GPT2Model GPT2LMHeadModel GPT2ForSequenceClassification GPT2ForTokenClassification",
    "gpt_neox": "GPTNeoXForSequenceClassification GPTNeoXForQuestionAnswering",
    "bert": "BertModel BertForMaskedLM BertForSequenceClassification BertForTokenClassification "
            "BertForQuestionAnswering BertForMultipleChoice BertForNextSentencePrediction",
    "vit": "ViTModel ViTForImageClassification",
    "gemma3": "Gemma3ForSequenceClassification Gemma3Model",
}  # fmt: skip
WITH_HEADS = [
    (wrapped(kind) if kind in WRAPPERS else small(kind, options=True))
    | {"architectures": [name], "id2label": dict.fromkeys("012", "label")}
    for kind, names in HEADS.items()
    for name in names.split()
]


@pytest.mark.parametrize("keys", WITH_HEADS, ids=lambda keys: keys["architectures"][0])
def test_architectures_decides_the_head(tmp_path, keys):
    assert_same_parameters(tmp_path, keys)


@pytest.mark.parametrize("keys", [*CONFIGS, *WITH_HEADS, *map(wrapped, WRAPPERS)], ids=lambda keys: keys["model_type"])
def test_the_operations_hold_every_parameter(tmp_path, keys):
    (tmp_path / "config.json").write_text(json.dumps(keys))
    model = read_config(tmp_path)
    images = {"image_size": 64} if model.vision else {}
    workload = load_workload(tmp_path, device="h100", framework="pytorch", precision="fp32", **images)
    shared_norm = keys.get("text_config", keys)["hidden_size_per_layer_input"] * bool(model.layers[0].embedding)
    assert workload.weight_bytes == 4 * (parameter_count(model) - shared_norm)
    assert len({gradient.name for gradient in workload.gradients}) == len(workload.gradients)
