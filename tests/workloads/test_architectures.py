"""Transformers by name and by config.json, against what the `transformers` library builds."""

import contextlib
import copy
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from traincast.config.settings import checked
from traincast.errors import InputError
from traincast.models.config_keys import NotMapped
from traincast.models.counts import forward_flops, parameter_count
from traincast.models.hugging_face import MAX_CONFIG_BYTES, architecture_from, is_config, read_config
from traincast.models.named import MODELS, NAMED, architecture_of
from traincast.models.published import PUBLISHED
from traincast.workloads.load import WorkloadSource, load_workload

LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_scaling": {"original_max_position_embeddings": 8192, "rope_type": "llama3"},
    "rms_norm_eps": 1e-5, "bos_token_id": 128000, "torch_dtype": "bfloat16", "use_cache": True,
    "_name_or_path": "modèle",
}  # fmt: skip
CLEAN = json.dumps(LLAMA_3_8B, indent=2, ensure_ascii=False)


def read(folder, content):
    (folder / "config.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(folder)


def built(config, **options):
    import transformers

    heads = {"bert": transformers.AutoModelForPreTraining, "vit": transformers.AutoModelForImageClassification}
    return heads.get(config.model_type, transformers.AutoModelForCausalLM).from_config(config, **options)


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
        "gpt2-xl": 1.558, "vit-large": 0.304, "vit-huge": 0.632, "gemma-2-9b": 9.24, "gemma-2-27b": 27.2,
        "gemma-3-4b": 4.3, "gemma-3-12b": 12.2, "gemma-3-27b": 27.4, "gemma-4-e2b": 5.1, "phi-3-mini": 3.82,
        "phi-4": 14.7, "gpt-oss-20b": 20.9, "gpt-oss-120b": 117, "llama-4-scout": 109, "llama-4-maverick": 402,
        "glm-5": 744, "minimax-m2": 229, "olmo-2-13b": 13.7, "granite-3-8b": 8.17, "pythia-1.4b": 1.415,
        "qwen-3-next-80b-a3b": 80, "qwen-3.5-397b-a17b": 397, "nemotron-h-8b": 8.1, "nemotron-3-nano-30b-a3b": 31.6,
    }  # fmt: skip
    assert {name: parameter_count(MODELS[name].architecture) / 1e9 for name in stated} == pytest.approx(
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
        ("google/gemma-3-27b-it", "gemma-3-27b"),
        ("meta-llama/Llama-4-Scout-17B-16E-Instruct", "llama-4-scout"),
        ("microsoft/Phi-3-mini-4k-instruct", "phi-3-mini"),
        ("openai/gpt-oss-20b", "gpt-oss-20b"),
        ("allenai/OLMo-2-1124-7B", "olmo-2-7b"),
        ("Qwen/Qwen3-Next-80B-A3B-Instruct", "qwen-3-next-80b-a3b"),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nemotron-3-nano-30b-a3b"),
    ],
)
def test_names_match_as_people_write_them(written, name):
    assert architecture_of(written) == MODELS[name].architecture


def test_every_name_is_its_own_and_a_near_one_is_not_taken_for_it():
    assert all(architecture_of(name) == model.architecture for name, model in MODELS.items())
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
        ("gemma-3-1b:experts=8", "experts cannot be changed"),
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
        ({"model_type": None}, "model_type: this key is required"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "layer_types: expected one of"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "lists 1 layers, and there are 32"),
        ({"model_type": "gemma3", "text_config": {"hidden_size": "x"}}, "text_config.hidden_size: expected"),
        ({"quantization_config": "gptq"}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size: this key is required"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers: expected a whole number from 1 to 1,024"),
        ({"vocab_size": float("nan")}, "vocab_size"),
        ({"num_key_value_heads": 5}, "multiple of kv_heads"),
        ({"note": " " * MAX_CONFIG_BYTES}, "larger than the limit"),
    ],
)
def test_a_wrong_value_is_refused_by_its_key(tmp_path, changes, message):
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


@pytest.mark.parametrize(
    "changes",
    [{"num_local_experts": 8}, {"sliding_window": 1024}, {"vision_config": {"layers": 2}}, {"head_dim": None}],
)
def test_a_key_that_transformers_ignores_changes_nothing(tmp_path, changes):
    assert read(tmp_path, json.dumps(LLAMA_3_8B | changes)) == NAMED["llama-3-8b"].architecture


@pytest.mark.parametrize("changes", [{"model_type": "mamba"}, {"hidden_act": "xielu"}])
def test_what_no_list_of_layers_describes_is_left_to_transformers(tmp_path, changes):
    with pytest.raises(NotMapped, match=r"mamba|xielu"):
        read(tmp_path, json.dumps(LLAMA_3_8B | changes))


def test_a_head_in_the_models_own_code_is_named(tmp_path):
    model = read(tmp_path, CLEAN.replace("CausalLM", "RewardModel"))
    assert "LlamaForRewardModel" in model.omitted[0]
    assert parameter_count(model) == 8_030_261_248 - 128256 * 4096 + 4097


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "nf4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}, "int8"),
        ({"quant_method": "gptq", "bits": 8}, "int8"),
        ({"quant_method": "awq"}, "int4"),
        ({"quant_method": "mxfp4"}, "int4"),
        ({"quant_method": "fp8"}, "int8"),
        ({"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"num_bits": 4}}}}, "int4"),
    ],
)
def test_a_quantised_checkpoint_sets_the_frozen_precision(tmp_path, config, precision):
    read(tmp_path, json.dumps(LLAMA_3_8B | {"quantization_config": config}))
    source = WorkloadSource.of([tmp_path], checked({}), "h100", tmp_path)
    assert source.facts(checked({"lora_rank": 8})).defaults.frozen_precision == precision
    assert any("checkpoint is quantised" in note for note in load_workload(tmp_path, device="h100").provenance.notes)


def test_a_vision_tower_takes_time_only_once_images_are_asked_for():
    text, one, two = (load_workload("gemma-3-4b", device="h100", images=count) for count in (0, 1, 2))
    assert text.model.parameters == two.model.parameters
    assert text.frozen_bytes > 0 == one.frozen_bytes
    assert text.compute_s < one.compute_s < two.compute_s
    assert two.model.flops - one.model.flops == pytest.approx(one.model.flops - text.model.flops)
    assert any("but not in time" in note for note in text.provenance.notes)
    assert any("memory and time" in note for note in one.provenance.notes)
    with pytest.raises(InputError, match="8,448 tokens, more than the sequence of 8,192"):
        load_workload("gemma-3-4b", images=33)
    with pytest.raises(InputError, match="no vision encoder"):
        load_workload("gemma-3-1b", images=1)


def test_capped_logits_are_saved_once_more(tmp_path):
    def saved_bytes(cap):
        (folder := tmp_path / str(cap)).mkdir()
        read(folder, json.dumps({"model_type": "gemma2", "final_logit_softcapping": cap}))
        return load_workload(folder, device="h100", framework="huggingface", sequence=2048, batch=1).activation_bytes

    assert saved_bytes(30.0) - saved_bytes(None) == 2048 * 256000 * 2


def test_scans_grow_linearly_with_the_sequence_and_widen_the_interval():
    short, long = (load_workload("qwen-3.5-9b:layers=3", device="h100", sequence=tokens) for tokens in (8192, 65536))
    assert long.model.flops == pytest.approx(8 * short.model.flops)
    assert long.compute_s < 8 * short.compute_s
    assert short.provenance.error > load_workload("qwen-3-8b", device="h100").provenance.error


def test_sparse_attention_costs_less_than_full_on_long_sequences():
    sparse, full = (architecture_of(name) for name in ("deepseek-v3.2", "deepseek-v3"))
    # The mean query has 65,536 earlier keys, and attends to 2,032: 128 heads, with 192 numbers a key and 128 a value.
    saved = (65536 - 2032) * 128 * (192 + 128)
    indexer = 65536 * 64 * (128 + 1) + 1536 * 64 * 128 + 7168 * (128 + 64)
    assert forward_flops(full, 2**17) - forward_flops(sparse, 2**17) == 2**17 * 61 * 2 * (saved - indexer)


@given(st.sampled_from(list(PUBLISHED)), st.data())
@settings(max_examples=200)
def test_a_config_with_any_value_in_any_key_gives_a_model_or_our_error(name, data):
    config = copy.deepcopy(PUBLISHED[name].config)
    keys = data.draw(st.sampled_from([config, *(part for part in config.values() if isinstance(part, dict))]))
    others = ["rope_scaling", "head_dim", "id2label", "layer_types", "architectures", "quantization_config"]
    values = st.sampled_from([None, True, 0, -1, 1, 3, 2.5, 1e300, "", "x", [], [1], {}, {"a": 1}])
    keys[data.draw(st.sampled_from([*keys, *others]))] = data.draw(values)
    with contextlib.suppress(InputError):
        assert parameter_count(architecture_from(config)) > 0
