"""Seeded plans against the validators of Megatron Core and torchtitan, in their current releases.

`make test-launchers` runs this in an environment of its own: Megatron needs Python 3.12. There is no GPU and no
Transformer Engine, so the answers to questions about those are supplied.
"""

import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed.pipelining

from launch.plans import case_of, launched, seeded_plan, written
from traincast.launch.write.files import launch_of
from traincast.launch.write.launch import layers_by_chunk

PLANS = range(50)
RARE = {  # layouts that a search seldom puts first
    "megatron": [
        ("llama-3-405b", {"tp": 8, "pp": 16, "virtual_stages": 8, "embedding_slots": True, "recompute": "selective"}),
        ("llama-3-70b", {"tp": 8, "pp": 4, "virtual_stages": 2, "global_batch": 24, "cuda_graphs": True}),
        ("llama-3-8b", {"offload": "activations", "attention": "flash-3", "cp": 2, "cp_method": "all-to-all"}),
        ("llama-3-8b", {"offload": "optimizer", "shard_gpus": 8, "precision": "fp8", "fp8_scaling": "block"}),
        ("llama-3-8b", {"optimizer": "muon", "strategy": "ddp", "attention": "standard"}),
        ("deepseek-v3", {"ep": 16, "pp": 8, "virtual_stages": 2, "ep_overlap": True, "ep_dispatch": "deepep"}),
    ],
    "torchtitan": [
        ("llama-3-405b", {"tp": 8, "pp": 16, "virtual_stages": 8, "embedding_slots": True}),
        ("llama-3-8b", {"offload": "parameters", "recompute": "full", "lora_rank": 8}),
        ("llama-3-8b", {"offload": "activations", "strategy": "ddp"}),
        ("llama-3-70b", {"pp": 4, "schedule": "gpipe", "recompute": "full", "recompute_share": 0.25}),
        ("deepseek-v3", {"ep": 16, "pp": 8, "schedule": "zb-v", "cp": 2, "cp_method": "all-to-all"}),
    ],
}


def cases(framework, plan):
    if isinstance(plan, int):
        return seeded_plan(framework, plan)
    model, keys = plan
    return [case_of(model, "dgx-h100", 16, **{"framework": framework, "global_batch": 256, "sequence": 4096} | keys)]


def megatron_validates(case, folder):
    from megatron.core import utils
    from megatron.training import argument_utils, arguments

    words, environment = launched(written(case, folder))
    capability = (10 if case.source.gpu.architecture.startswith("blackwell") else 9, 0)
    with (
        mock.patch.dict(os.environ, environment | {"WORLD_SIZE": str(case.devices)}),
        mock.patch.object(sys, "argv", words[words.index("./pretrain_gpt.py") :]),
        mock.patch.object(arguments, "get_device_arch_version", lambda: capability[0]),
        mock.patch.object(torch.cuda, "get_device_capability", lambda *_: capability),
        mock.patch.object(utils, "get_te_version", lambda: utils.PkgVersion("2.19.0")),
        mock.patch("megatron.core.transformer.moe.moe_utils.fused_permute", True),
        mock.patch.multiple("megatron.core.transformer.moe.moe_utils", **dict.fromkeys(FUSED_PERMUTES, True)),
        mock.patch("megatron.core.models.common.embeddings.rope_utils.fused_apply_rotary_pos_emb", True),
    ):
        args = arguments.validate_args(arguments.parse_args())
        args.padded_vocab_size = args.vocab_size
        config = argument_utils.core_transformer_config_from_args(args)
        argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args, config))
    return args, config


FUSED_PERMUTES = ["fused_permute_with_probs", "fused_sort_chunks_by_index", "fused_sort_chunks_by_index_with_probs"]
FUSED_PERMUTES += ["fused_unpermute"]


@pytest.mark.parametrize("plan", [*PLANS, *RARE["megatron"]], ids=str)
def test_megatron_accepts_a_plan_and_cuts_it_as_it_was_timed(plan, tmp_path):
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    for case in cases("megatron", plan):
        assert not launch_of(case).differences
        job, (args, config) = case.job(), megatron_validates(case, tmp_path)
        assert (args.data_parallel_size, args.global_batch_size) == (job.mesh.dp, job.samples)
        stages, virtual, _ = job.pipeline
        turns = range(virtual) if virtual > 1 else [None]
        places = [(turn, stage) for turn in turns for stage in range(stages)]
        if spelt := config.pipeline_model_parallel_layout:
            built = [[kind.name for kind in spelt.layout[stage][turn or 0]].count("decoder") for turn, stage in places]
        else:
            built = [get_num_layers_to_build(config, *place) for place in places]
        assert built == layers_by_chunk(job)


@pytest.fixture(scope="module")
def torchtitan():
    """It wants a nightly PyTorch, for two names that only Dist-MoE uses; and kernels for linear attention."""
    missing = dict.fromkeys(("analyze_pipeline_activation_liveness", "PipelineStageInfo"), object)
    with mock.patch.multiple(torch.distributed.pipelining, create=True, **missing):
        importlib.import_module("torchtitan.config.transform")
    with (
        mock.patch("torchtitan.models.common.attn_gym._load_module", lambda _: None),
        mock.patch("torchtitan.distributed.accelerator_graph.accelerator_graphs_supported", lambda: True),
    ):
        yield


@pytest.mark.parametrize("plan", [*PLANS, *RARE["torchtitan"]], ids=str)
@pytest.mark.usefixtures("torchtitan")
def test_torchtitan_accepts_a_plan_and_cuts_it_as_it_was_timed(plan, tmp_path, monkeypatch):
    from torchtitan.config import ConfigLoader
    from torchtitan.distributed import pipeline_parallel
    from torchtitan.distributed.parallelism_context import ParallelismContext

    for at, case in enumerate(cases("torchtitan", plan)):
        assert not launch_of(case).differences
        job, (words, environment) = case.job(), launched(written(case, tmp_path / str(at)))
        monkeypatch.syspath_prepend(environment["PYTHONPATH"])
        monkeypatch.delitem(sys.modules, "recipe", raising=False)
        config = ConfigLoader().load(words[words.index("torchtitan.train") + 1 :])
        topology = SimpleNamespace(world_size=job.ranks, real_pp_group_for_fake_spmd=None)
        mesh, parallelism = (
            ParallelismContext.from_config(config.parallelism, topology, dump_folder=""),
            config.parallelism,
        )
        assert (len(config.model.layers), config.model.dim) == (len(case.architecture.layers), case.architecture.hidden)
        tokens = config.training.num_tokens_per_microbatch_per_dp_rank * mesh.dp_replicate * mesh.dp_shard
        assert config.training.num_tokens_per_train_step == tokens * job.pipeline.microbatches
        if job.mesh.pp > 1:
            sizes = pipeline_parallel._get_pipeline_metadata(mesh, parallelism, config.model)
            parts = parallelism.pipeline_parallel_module_fqns_per_model_part
            parts = parts or pipeline_parallel._generate_llm_fqn_per_model_part(*sizes)
            assert [sum(name.startswith("layers") for name in part) for part in parts] == layers_by_chunk(job)
