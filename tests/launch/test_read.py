"""Scripts and configurations, as each framework's users write them."""

import json
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from launch.logs import megatron_arguments, megatron_steps, torchtitan_steps
from traincast.errors import InputError
from traincast.files.document import Document
from traincast.launch.read.shell import Shell
from traincast.models.counts import parameter_count
from traincast.models.named import architecture_of
from traincast.network.load import topology_document
from traincast.runs.job_files import is_job_file, read_job
from traincast.studies.from_files import with_files

FILES = Path(__file__).parent / "files"
SHAPE = "--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 --micro-batch-size 2"


@pytest.fixture
def read(tmp_path):
    def read_(text, name="job", **beside):
        for other, content in beside.items():
            (tmp_path / other.replace("__", ".")).write_text(content)
        (tmp_path / name).write_text(text)
        return read_job([tmp_path / name]).job

    return read_


def holds(job, **settings):
    return {key: job.settings.get(key) for key in settings} == settings


def asked(*files, workload=(), topology="dgx-h100", **flags):
    return with_files(workload, files, topology_document(topology), Document(flags, "--set"))


SCRIPTS = {
    "arrays": """N=4; A=(--a $N  # a comment
        "--b two" --c='x y'); A+=(--d); B=("${A[@]}" --e ${N}k)
        show ${A[0]} "${B[@]}" ${A[@]}""",
    "strings": 'X=" \\\n  --a 1 \\\n  "\nX="$X --b ${UNSET:-2}"; X+=" --c \\"q\\""\nshow $X \\\n  "${X:+set}"',
    "sums": "A=8; B=$((A * 2 / 3 + $A % 5)); let C=B*2; D=`expr $A \\* 2`; E=$(( (A+1)**2 )); show $B $C $D $E",
    "branches": """S=7B; F=
        if [ "$S" = 1B ]; then L=1; elif [[ $S == 7* && -z "$F" ]]; then L=7; else L=0; fi
        case $S in 1B|3B) H=1;; 7B) H=2;; *) H=3;; esac
        [ $L -gt 5 ] && K=big || K=small
        if ! [ -n "$F" ]; then M=none; fi
        if (( L < 5 )); then M=few; fi
        show $L $H $K $M""",
    "functions": 'go() { local n=$1; show --n $n "$@"; }\n: ${P:=3}\ngo $P x',
    "indirect": 'CMD="show --a 1\n --b 2"; echo $CMD >/dev/null; eval $CMD 2>&1 | cat',
}


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_expands_as_bash_expands_it(script):
    shown = subprocess.run(["bash", "-c", f'show() {{ printf "%s\\n" "$@"; }}\n{script}'], capture_output=True, env={})
    shell = Shell({})
    shell.follow(script)
    assert [words[1:] for words in shell.commands if words[0] == "show"] == [shown.stdout.decode().splitlines()]


def test_a_script_is_never_run(read, tmp_path):
    job = read(f"touch {tmp_path}/ran; X=$(touch {tmp_path}/ran)\ntorchrun pretrain_gpt.py {SHAPE} --save $X")
    assert job.model
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("script", ["A=xx\n" + "A=$A$A\n" * 60, "f() { f; }; f", "source job"])
def test_a_script_without_end_is_refused(read, script):
    with pytest.raises(InputError, match=r"limit|too deeply"):
        read(f"{script}\ntorchrun a.py")


def test_a_megatron_script_gives_the_model_the_layout_and_megatrons_own_defaults():
    found = asked(workload=[str(FILES / "megatron_launch.sh")])
    assert parameter_count(architecture_of(found.workload[0])) == 8_030_261_248  # Llama 3 8B
    assert architecture_of(found.workload[0]).dropout  # 0.1 unless it is turned off
    assert found.nodes == 4
    assert holds(found.files.job, tp=4, pp=2, batch=1, global_batch=512, recompute="selective", zero_stage=1)
    assert found.values.data["overlap"] is False


def test_flags_win_and_the_gpus_are_spread_over_the_nodes_asked_about():
    found = asked(FILES / "megatron_launch.sh", topology="gb200-nvl72", tp=1, accumulation=4)
    assert (found.nodes, found.values.data["tp"]) == (8, 1)
    assert "global_batch" not in found.values.data
    assert "sequence_parallel" not in found.values.data


def test_megatron_deepspeed_under_slurm_with_its_json_in_the_script(read):
    job = read(f"""#!/bin/bash
#SBATCH --nodes=6
#SBATCH --gres=gpu:a100:4
STAGE=2
cat <<EOT > ./ds.$SLURM_JOB_ID.json
{{"train_batch_size": 96, "zero_optimization": {{"stage": $STAGE, "offload_optimizer": {{"device": "cpu"}}}}}}
EOT
export LAUNCHER="python -m torch.distributed.run --nproc_per_node 4 --nnodes $SLURM_NNODES --rdzv_id $(hostname -s)"
export CMD="`pwd`/pretrain_gpt.py {SHAPE} --fp16 --deepspeed --checkpoint-activations --vocab-file $V/v.json"
srun --wait=60 bash -c "$LAUNCHER --node_rank \\$SLURM_PROCID $CMD" 2>&1 | tee log""")
    assert (job.model, job.gpus, job.gpus_per_node) == ("gpt2-medium", 24, 4)
    assert holds(job, framework="megatron-legacy", zero_stage=2, offload="optimizer", global_batch=96)
    assert holds(job, precision="fp16", recompute="full", attention="standard")


@pytest.mark.parametrize("pattern", ["'([0]*3+[1]*58)'", f"'{[0] * 3 + [1] * 58}'", "'[0]*1+[0,0]+[1]*58'"])
def test_experts_and_latent_attention(read, pattern):
    job = read(f"""torchrun pretrain_gpt.py --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --swiglu \\
      --num-attention-heads 128 --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-layernorm \\
      --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048 --moe-shared-expert-intermediate-size 2048 \\
      --moe-router-num-groups 8 --moe-router-group-topk 4 \\
      --moe-layer-freq {pattern} --vocab-size 129280 --position-embedding-type rope --normalization RMSNorm \\
      --untie-embeddings-and-output-weights --disable-bias-linear --hidden-dropout 0.0 --seq-length 4096 --bf16 \\
      --expert-model-parallel-size 64 --pipeline-model-parallel-size 8 --moe-token-dispatcher-type flex \\
      --pipeline-model-parallel-layout 'Et*3|(tttt|)*14ttL' --mtp-num-layers 1 --moe-grouped-gemm --fp8-format e4m3""")
    assert job.model == "deepseek-v3"
    assert holds(job, ep=64, ep_dispatch="deepep", virtual_stages=2, precision="fp8", routing="real")
    assert job.unmodelled == ["mtp_num_layers"]


def test_what_only_running_would_give_is_named_with_its_flag(tmp_path):
    script = tmp_path / "run.sh"
    script.write_text(f"TP=${{1:?the size}}\ntorchrun pretrain_gpt.py {SHAPE} --tensor-model-parallel-size $TP")
    with pytest.raises(InputError, match=r"--tensor-model-parallel-size comes from \$1.*--tp"):
        asked(script)
    assert asked(script, tp=2).values.data["tp"] == 2
    script.write_text(f"torchrun pretrain_gpt.py {SHAPE} --ffn-hidden-size $FFN")
    with pytest.raises(InputError, match=r"\$FFN.*config\.json"):
        asked(script)


def test_data_files_that_a_script_names_are_not_read_and_a_name_decides_nothing(read):
    job = read(f"torchrun pretrain_gpt.py {SHAPE} --vocab-file vocab.json", vocab__json='{"recipe": 1}\n{"a": 2}')
    assert (job.model, job.settings["framework"]) == ("gpt2-medium", "megatron")
    assert read('{"zero_optimization": {"stage": 2}}', "config.json").settings["zero_stage"] == 2


def test_deepspeeds_auto_leaves_values_to_the_trainer(read):
    alone = read_job([FILES / "ds_config.json"]).job
    assert holds(alone, framework="deepspeed", zero_stage=3, offload="parameters", batch=None, precision=None)
    job = read(
        "deepspeed --num_gpus 4 train.py --model_name_or_path /models/Qwen2.5-7B-Instruct --bf16 True "
        "--per_device_train_batch_size 2 --gradient_accumulation_steps 8 --gradient_checkpointing False "
        "--model_max_length 2048 --deepspeed configs/ds.json",
        ds__json=(FILES / "ds_config.json").read_text(),
    )
    assert architecture_of(job.model) == architecture_of("qwen-2.5-7b")
    assert job.gpus == 4
    assert holds(job, zero_stage=3, batch=2, accumulation=8, precision="bf16", sequence=2048, recompute="none")


@pytest.mark.parametrize(
    ("lines", "settings"),
    [
        ("MULTI_GPU", {"strategy": "ddp"}),
        ("FSDP\nfsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}", {"zero_stage": 3, "shard_nodes": 1}),
        ("FSDP\nfsdp_config: {fsdp_sharding_strategy: 2}", {"zero_stage": 2, "shard_nodes": None}),
        ("FSDP\nfsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: false}", {"zero_stage": 2}),
        ("FSDP\nfsdp_config: {fsdp_offload_params: true}", {"zero_stage": 3, "offload": "parameters"}),
        (
            "DEEPSPEED\ndeepspeed_config: {zero_stage: 2, offload_optimizer_device: cpu, offload_param_device: none}",
            {"framework": "deepspeed", "zero_stage": 2, "offload": "optimizer"},
        ),
    ],
)
def test_accelerate(read, lines, settings):
    job = read(f"mixed_precision: fp16\nnum_machines: 2\nnum_processes: 8\ndistributed_type: {lines}\n")
    assert (job.gpus, job.gpus_per_node) == (8, 4)
    assert holds(job, precision="fp16", **settings)


def test_llama_factory_recomputes_by_default_and_names_its_zero_stage(read):
    job = read("""### model
model_name_or_path: meta-llama/Meta-Llama-3-8B-Instruct
quantization_bit: 4
stage: dpo
finetuning_type: lora
lora_target: all
deepspeed: examples/deepspeed/ds_z2_offload_config.json  # not at hand
cutoff_len: 2048
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
enable_liger_kernel: true
bf16: true
""")
    assert holds(job, lora_rank=8, frozen_precision="nf4", recompute="full", zero_stage=2, offload="optimizer")
    assert holds(job, loss="fused", fused_kernels=True, sequence=2048, lora_targets=None)
    assert job.unmodelled == ["the further passes of dpo"]


def test_axolotl(read):
    job = read("""base_model: NousResearch/Llama-2-7b-hf
adapter: qlora
lora_r: 32
lora_target_modules: [q_proj, v_proj]
sequence_len: 4096
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
optimizer: paged_adamw_8bit
bf16: auto
gradient_checkpointing: true
deepspeed:
fsdp: [full_shard, auto_wrap]
fsdp_config: {fsdp_offload_params: true}
""")
    assert architecture_of(job.model) == architecture_of("llama-2-7b")
    assert holds(job, lora_rank=32, lora_targets="attention", frozen_precision="nf4", optimizer="adamw-8bit")
    assert holds(job, framework="huggingface", zero_stage=3, offload="parameters", batch=2, precision="bf16")
    assert job.assumed == []


def test_trl_through_accelerate_with_flags_over_both_files(read):
    job = read(
        "accelerate launch --config_file zero.yaml --num_processes 4 sft.py --config sft.yaml --max_length 512",
        zero__yaml="distributed_type: DEEPSPEED\nnum_processes: 8\ndeepspeed_config:\n  zero_stage: 3\n",
        sft__yaml="model_name_or_path: Qwen/Qwen3-8B\ndataset_name: a/b\nmax_length: 1024\nuse_peft: true\n",
    )
    assert job.gpus == 4
    assert holds(job, zero_stage=3, sequence=512, batch=8, lora_rank=16, recompute="full")


def test_torchtitans_toml(read):
    job = read("""[model]
name = "llama3"
flavor = "70B"
converters = ["float8"]
[training]
local_batch_size = 8
seq_len = 8192
compile = true
[parallelism]
data_parallel_replicate_degree = 2
data_parallel_shard_degree = 4
tensor_parallel_degree = 8
pipeline_parallel_degree = 2
pipeline_parallel_schedule = "Interleaved1F1B"
[activation_checkpoint]
mode = "selective"
selective_ac_option = "2"
""")
    assert (architecture_of(job.model), job.gpus) == (architecture_of("llama-3-70b"), 128)
    assert holds(job, tp=8, pp=2, virtual_stages=2, batch=1, accumulation=8, shard_gpus=4, zero_stage=2)
    assert holds(job, recompute="full", recompute_share=0.5, precision="fp8", compiled=True)


def test_torchtitans_saved_configuration(read):
    saved = {
        "model": {"max_context_length": 4096},
        "hf_assets_path": "./assets/hf/Llama-3.1-8B",
        "training": {"num_tokens_per_microbatch_per_dp_rank": 8192, "num_tokens_per_train_step": 2**20},
        "parallelism": {"data_parallel_shard_degree": -1, "tensor_parallel_degree": 2},
        "activation_remat": {"save_regions": []},
    }
    job = read(json.dumps(saved))
    assert (architecture_of(job.model), job.gpus) == (architecture_of("llama-3-8b"), None)
    assert holds(job, sequence=4096, batch=2, global_batch=256, tp=2, recompute="full")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Dear diary", "not a training log"),
        ('{"zero_optimization": {"stage": 3', "not valid JSON"),
        ('{"zero_optimization": {"stage": "three"}}', 'zero_optimization.stage: "three" is not a number'),
    ],
)
def test_a_bad_file_gets_one_clear_error(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_traces_workloads_and_tables_are_not_taken_for_a_jobs_files(tmp_path):
    (table := tmp_path / "runs.csv").write_text("nodes,gpus,step_s,framework\n1,8,2.0,deepspeed\n")
    others = [table, *(FILES.parents[1] / "traces/cases").iterdir(), FILES.parents[1] / "samples/workload-v1.json"]
    assert [path.name for path in others if is_job_file(path)] == []


def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path):
    log = megatron_arguments() + megatron_steps([2.0] * 3) + torchtitan_steps(900, 1.0)
    state = {"global_step": 9, "total_flos": 1e9, "log_history": [{"step": 9, "train_runtime": 4.0}]}
    samples = [*SCRIPTS.values(), *(path.read_text() for path in sorted(FILES.iterdir())), log, json.dumps(state)]
    pieces = ["0", "-1", "1e99", "9" * 5000, "$X", "$((", '"', "{", "[]", "null", "\n", "", "é", "if", "()", "²"]
    random = Random(0)
    for _ in range(200):
        words = re.split(r"(\W)", random.choice(samples))
        for _ in range(3):
            words[random.randrange(len(words))] = random.choice(pieces)
        (tmp_path / "file").write_text("".join(words), encoding="utf-8")
        with suppress(InputError):
            assert read_job([tmp_path / "file"]).settings_under({}, 8) is not None
