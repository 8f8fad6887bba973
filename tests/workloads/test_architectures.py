"""Transformers by name and by config.json, against what the `transformers` library builds."""

import contextlib
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from traincast.errors import InputError
from traincast.models.counts import forward_flops, parameter_count
from traincast.models.hugging_face import MAX_CONFIG_BYTES, is_config, read_config
from traincast.models.named import NAMED, architecture_of

LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_scaling": {"original_max_position_embeddings": 8192, "rope_type": "llama3"},
    "rms_norm_eps": 1e-5, "bos_token_id": 128000, "torch_dtype": "bfloat16", "use_cache": True,
    "_name_or_path": "modèle",
}  # fmt: skip
CLEAN = json.dumps(LLAMA_3_8B, indent=2, ensure_ascii=False)

SMALL = {"hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 3, "num_attention_heads": 8}
DECODER = SMALL | {"vocab_size": 500, "num_key_value_heads": 2}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
LATENT = {
    "num_key_value_heads": 8, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16,
    "n_routed_experts": 8, "n_shared_experts": 2, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
}  # fmt: skip
CONFIGS = [
    ("llama", DECODER),
    ("llama", DECODER | {"head_dim": 32, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("mistral", DECODER),
    ("mixtral", DECODER | {"num_local_experts": 4}),
    ("qwen2", DECODER),
    ("qwen2_moe", DECODER | ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 96}),
    ("qwen3", DECODER),
    ("qwen3_moe", DECODER | ROUTED | {"num_experts": 6, "mlp_only_layers": [0]}),
    ("deepseek_v2", DECODER | ROUTED | LATENT | {"q_lora_rank": None}),
    ("deepseek_v3", DECODER | ROUTED | LATENT | {"q_lora_rank": 48}),
    ("gpt2", {"n_embd": 128, "n_layer": 3, "n_head": 8, "vocab_size": 500}),
    ("bert", SMALL | {"vocab_size": 500}),
    ("vit", SMALL | {"image_size": 64, "num_labels": 10}),
]


def read(folder, content):
    (folder / "config.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(folder)


def built(config, **options):
    import transformers

    heads = {"bert": transformers.AutoModelForPreTraining, "vit": transformers.AutoModelForImageClassification}
    return heads.get(config.model_type, transformers.AutoModelForCausalLM).from_config(config, **options)


@pytest.mark.parametrize(("kind", "keys"), CONFIGS, ids=[kind for kind, _ in CONFIGS])
def test_parameters_and_flops_are_those_of_the_model_that_transformers_builds(tmp_path, kind, keys):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    config = transformers.AutoConfig.for_model(kind, **keys)
    ours = read(tmp_path, config.to_json_string(use_diff=False))
    # On the CPU, as routing depends on values; eager kernels, as the counter sees inside no others.
    model = built(config, attn_implementation="eager", experts_implementation="eager")
    assert parameter_count(ours) == sum(parameter.numel() for parameter in model.parameters())
    sample = torch.zeros(1, 3, 64, 64) if kind == "vit" else torch.arange(64)[None]
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(sample)
    sequence = ours.sequence if kind == "vit" else 64
    assert forward_flops(ours, sequence, masked_scores=True) == pytest.approx(counter.get_total_flops(), rel=0.02)


@pytest.mark.parametrize(
    ("name", "kind", "keys"),
    [  # each class's defaults are that published model's shape
        ("llama-2-7b", "llama", {}),
        (
            "llama-3-8b",
            "llama",
            {key: LLAMA_3_8B[key] for key in ("intermediate_size", "num_key_value_heads", "vocab_size")},
        ),
        ("mistral-7b", "mistral", {}),
        ("mixtral-8x7b", "mixtral", {}),
        ("deepseek-v3", "deepseek_v3", {}),
        ("gpt2", "gpt2", {}),
        ("bert-base", "bert", {}),
        ("vit-base", "vit", {"num_labels": 1000}),
    ],
)
def test_a_full_size_model_has_the_parameters_that_it_has_on_the_meta_device(tmp_path, name, kind, keys):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **keys)
    with torch.device("meta"):
        theirs = sum(parameter.numel() for parameter in built(config).parameters())
    assert (
        parameter_count(NAMED[name].architecture) == parameter_count(read(tmp_path, config.to_json_string())) == theirs
    )


def test_every_named_model_has_the_billions_that_its_makers_state():
    stated = {  # in the model cards
        "llama-2-13b": 13.0, "llama-2-70b": 69.0, "llama-3-1b": 1.24, "llama-3-3b": 3.21, "llama-3-70b": 70.6,
        "llama-3-405b": 406, "mixtral-8x22b": 141, "qwen-2.5-0.5b": 0.494, "qwen-2.5-1.5b": 1.54, "qwen-2.5-3b": 3.09,
        "qwen-2.5-7b": 7.61, "qwen-2.5-14b": 14.7, "qwen-2.5-32b": 32.8, "qwen-2.5-72b": 72.7, "qwen-2-57b-a14b": 57.4,
        "qwen-3-0.6b": 0.596, "qwen-3-1.7b": 1.72, "qwen-3-4b": 4.02, "qwen-3-8b": 8.19, "qwen-3-14b": 14.8,
        "qwen-3-32b": 32.8, "qwen-3-30b-a3b": 30.5, "qwen-3-235b-a22b": 235, "deepseek-v3": 671, "gpt-175b": 175,
        "gpt2-xl": 1.558, "vit-large": 0.304, "vit-huge": 0.632,
    }  # fmt: skip
    assert {name: parameter_count(NAMED[name].architecture) / 1e9 for name in stated} == pytest.approx(
        stated, rel=0.005
    )


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("meta-llama/Meta-Llama-3.1-405B-Instruct", "llama-3-405b"),
        ("Llama3 70B", "llama-3-70b"),
        ("llama-3.2-1b", "llama-3-1b"),
        ("Llama-2-7b-chat-hf", "llama-2-7b"),
        ("mistralai/Mixtral-8x7B-v0.1", "mixtral-8x7b"),
        ("Qwen2.5-72B", "qwen-2.5-72b"),
        ("qwen3-235b", "qwen-3-235b-a22b"),
        ("DeepSeek-V3", "deepseek-v3"),
        ("ViT-L/16", "vit-large"),
        ("bert-base-uncased", "bert-base"),
        ("mpt-7b", "gpt-7b"),
    ],
)
def test_names_match_as_people_write_them(written, name):
    assert architecture_of(written) == NAMED[name].architecture


def test_every_name_is_its_own_and_a_near_one_is_not_taken_for_it():
    assert all(architecture_of(name) == model.architecture for name, model in NAMED.items())
    assert [architecture_of(name) for name in ("llama", "llama-3-13b", "llama-3.2-11b", "qwen-3", "")] == [None] * 5


def test_dimensions_that_are_not_given_follow_those_that_are():
    gpt = architecture_of("gpt:hidden=1024,sequence=512")
    mixer, mlp = gpt.layers[0].mixer, gpt.layers[0].mlp
    assert (mixer.heads, mixer.kv_heads, mixer.head_dim, mlp.ffn, gpt.positions) == (16, 16, 64, 4096, 512)
    routed = architecture_of("llama-3-8b:heads=16,experts=64,top_k=6,expert_ffn=1024,tied=1")
    mixer = routed.layers[0].mixer
    assert (mixer.kv_heads, mixer.head_dim, routed.experts.ffn, routed.tied_embeddings) == (8, 256, 1024, True)
    assert architecture_of("mixtral-8x7b:experts=0") == replace(NAMED["mistral-7b"], window=0).architecture


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("llama-3-8b:heads=4", r"heads \(4\) must be a multiple of kv_heads \(8\)"),
        ("llama-3-8b:top_k=2", "top_k needs experts"),
        ("mixtral-8x7b:top_k=9", "cannot pass the number of experts"),
        ("llama-3-8b:layer=2", 'did you mean "layers"'),
        ("llama-3-8b:layers=1025", "from 1 to 1,024"),
    ],
)
def test_an_impossible_change_is_refused_with_its_rule(name, message):
    with pytest.raises(InputError, match=message):
        architecture_of(name)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("4096", '"4096"').replace("14336", "14336.0").replace('"llama"', '"Llama"'),
    ],
    ids=range(5),
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == NAMED["llama-3-8b"].architecture
    assert is_config(tmp_path)
    assert is_config((tmp_path / "config.json").rename(tmp_path / "my model.json"))
    assert not is_config(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, 'model_type: "mamba" is not modelled'),
        ({"num_local_experts": 8}, "num_local_experts: not modelled for llama"),
        ({"sliding_window": 1024}, "sliding_window: not modelled"),
        ({"vision_config": {"layers": 2}}, "vision_config: not modelled"),
        ({"layer_types": ["linear_attention"] * 32}, "layer_types"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_act": "xielu"}, "hidden_act"),
        ({"hidden_size": None}, "hidden_size: this key is required"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers: expected a whole number from 1 to 1,024"),
        ({"vocab_size": float("nan")}, "vocab_size"),
        ({"num_key_value_heads": 5}, "multiple of kv_heads"),
        ({"note": " " * MAX_CONFIG_BYTES}, "larger than the limit"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(InputError, match=rf"config\.json: .*{message}"):
        read(tmp_path, json.dumps(LLAMA_3_8B | changes))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN[:-2] + ",\n}", r"config\.json:\d+: not valid JSON"),
        (CLEAN[:-2] + ', "hidden_size": 8192}', "hidden_size: given twice"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "expected a JSON object"),
    ],
    ids=range(4),
)
def test_a_faulty_config_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_a_head_that_is_not_the_one_counted_is_named(tmp_path):
    (omitted,) = read(tmp_path, CLEAN.replace("CausalLM", "SequenceClassification")).omitted
    assert "LlamaForSequenceClassification" in omitted


@given(st.sampled_from(CONFIGS), st.data())
def test_a_config_with_any_value_in_any_key_gives_a_model_or_our_error(tmp_path_factory, config, data):
    keys = config[1] | {"model_type": config[0]}
    values = st.sampled_from([None, True, 0, -1, 1, 3, 2.5, 1e300, "", "x", [], [1], {}, {"a": 1}])
    keys[data.draw(st.sampled_from([*keys, "rope_scaling", "head_dim", "id2label", "patch_size"]))] = data.draw(values)
    with contextlib.suppress(InputError):
        assert parameter_count(read(tmp_path_factory.getbasetemp(), json.dumps(keys))) > 0
