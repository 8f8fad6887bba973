"""Training logs: the step, the memory and the options that they state."""

import gzip
import json
import pickle
import subprocess
import sys
import tracemalloc

import pytest

from launch.logs import bar, megatron_arguments, megatron_steps, torchtitan_steps
from traincast.files.document import Document
from traincast.network.load import topology_document
from traincast.runs.job_files import read_job
from traincast.studies.check.judge_run import check_run
from traincast.units import GIB, MIB

MEMORY = "[Rank {}] (after 1 iterations) memory (MB) | allocated: 9.0 | max allocated: {} | max reserved: 4096.0\n"
LOG = megatron_arguments() + megatron_steps([9.0, 2.0, 2.1]) + MEMORY.format(0, 3072.0) + MEMORY.format(1, 1024.0)
LOG += megatron_steps([1.9], first=4) + " validation loss at iteration 4 | \n" + megatron_steps([7.0], first=5)


@pytest.fixture
def checked(tmp_path):
    def checked_(content, model=None, **flags):
        if isinstance(content, str | bytes):
            (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
            content = tmp_path / "log"
        return check_run(content, topology_document("dgx-h100"), model, [], Document(flags, "--set"))

    return checked_


def prefixed(prefix):
    return "".join(prefix + line for line in LOG.splitlines(keepends=True))


SAVED = {
    "plain": LOG,
    "srun": prefixed(" 12: "),
    "torchrun": prefixed("[default0]:"),
    "pdsh": prefixed("node-7: "),
    "colours": prefixed("\x1b[0m\x1b[1;32m"),
    "windows": LOG.replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(LOG.encode()),
    "cut off": LOG + megatron_steps([2.0], first=6).partition("00.0")[0],
    "restarted": megatron_arguments(world_size=8) + megatron_steps([4.0] * 50) + "Traceback\n" + LOG,
    "failed again": LOG + megatron_arguments(world_size=8) + megatron_steps([30.0]),
    "ramped up": megatron_arguments() + megatron_steps([1.0] * 9, batch=32) + megatron_steps([1.9, 2.0, 2.1], first=10),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_megatron_log_gives_the_same_run_however_it_was_saved(checked, content):
    run = checked(content).figures()
    assert (run["measured_step_s"], run["model"], run["devices"]) == (2.0, "llama-3-8b", 16)
    assert (run["settings"]["tp"], run["settings"]["global_batch"]) == (2, 64)


def test_memory_is_that_of_the_fullest_rank(checked):
    assert checked(LOG).run.memory == {"allocated": 3 * GIB, "reserved": 4 * GIB}


def test_a_long_log_is_read_in_bounded_memory(tmp_path):
    noise = "host:1:2 [0] NCCL INFO AllReduce: opCount 1 sendbuff 0x7f recvbuff 0x7f count 1024\n" * 12_000
    with (path := tmp_path / "log").open("w") as file:
        file.write(megatron_arguments())
        for part in range(60):
            file.write(noise + (megatron_steps([2.0] * 600, first=part * 600) if part > 10 else ""))
    tracemalloc.start()
    files = read_job([path])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert path.stat().st_size > 60 * MIB > 2 * peak
    assert (files.job.gpus, files.series.lines, len(files.series.kept) < 20_000) == (16, 49 * 600, True)


@pytest.mark.parametrize(
    "header",
    [
        "INFO - Building 2-D device mesh with ['dp_shard', 'tp'], [8, 2]\nINFO - Building llama3 8B with Args(dim=4)\n"
        "INFO - Trainer is initialized with local batch size 2, global batch size 32, gradient accumulation steps 2, "
        "sequence length 4096, total steps 9\nINFO - Applied full activation checkpointing to the model\n",
        "INFO - Building device mesh with parallelism: pp=1, dp_replicate=1, dp_shard=8, cp=1, tp=2, ep=1\n"
        "INFO - Model Llama3Model.Config size: 8,030,261,248 total parameters, 1 architecturally active parameters\n"
        "INFO - Trainer is initialized with 8192 tokens per DP rank, 131072 tokens per train step, gradient "
        "accumulation steps 2, maximum context length 4096, total steps 9\n"
        '[rank0]:INFO - Running with configs: {\n[rank0]:  "activation_remat.__class__": "FullActivationRematConfig"\n'
        "[rank0]:}\n",
    ],
    ids=["0.2", "0.5"],
)
def test_a_torchtitan_log(checked, header):
    run = checked(header + torchtitan_steps(4096, step_s=2.0))
    assert run.verdict.measured_s == 32 * 4096 / (16 * 4096)
    assert (run.case.devices, run.case.config.tp, run.case.config.batch) == (16, 2, 2)
    assert (run.case.workload().name, run.case.config.recompute) == ("llama-3-8b", "full")
    assert run.run.memory == {"reserved": 41 * GIB}


def test_step_lines_alone_give_the_batch_by_their_times_of_day(checked):
    run = checked(torchtitan_steps(6144, step_s=2.0), "llama-3-8b", sequence=4096)
    assert (run.case.config.batch, run.verdict.measured_s) == (3, 2.0)


def test_trainers_own_bar_is_told_from_those_of_loading_and_evaluation(checked):
    log = bar("Loading checkpoint shards: ", 4, range(5), "60.00s/it") + bar("", 9, range(10), "9.00it/s")
    log += "\n***** Running training *****\n  Instantaneous batch size per device = 4\n"
    log += "  Total train batch size (w. parallel, distributed & accumulation) = 1,024\n"
    log += "  Gradient Accumulation steps = 16\n  Number of trainable parameters = 1,235,814,400\n"
    log += bar("", 500, range(1, 20), " 2.50s/it") + bar("", 80, range(81), "4.00it/s")
    run = checked(log, sequence=512)
    assert (run.verdict.measured_s, run.case.devices, run.case.workload().name) == (2.5, 16, "llama-3-1b")
    assert run.run.restarts == 0


def test_trainers_folder_gives_the_mean_step_without_evaluation_and_is_never_unpickled(checked, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    rates = {"train_samples_per_second": 14.5, "train_steps_per_second": 0.45}
    history = [{"step": 50, "eval_runtime": 20.0}, {"step": 100, "train_runtime": 220.0, **rates}]
    flops = 6 * (1_235_814_400 - 128_256 * 2048) * 100 * 32 * 700
    state = {"global_step": 100, "log_history": history, "train_batch_size": 4, "total_flos": float(flops)}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    (tmp_path / "training_args.bin").write_bytes(pickle.dumps(Trap()))
    adapter = {"base_model_name_or_path": "meta-llama/Llama-3.2-1B", "peft_type": "LORA", "r": 64}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    run = checked(tmp_path, nodes=1)
    assert run.verdict.measured_s == 2.0
    assert (run.case.config.lora_rank, run.case.config.global_batch, run.case.config.sequence) == (64, 32, 700)
    assert not (tmp_path / "unpickled").exists()


def test_trainers_summary_alone_gives_the_mean_step(checked):
    log = "  Total optimization steps = 1,000\n{'train_runtime': 81000.0, 'train_steps_per_second': 0.012}\n"
    assert checked(log, "llama-3-8b").verdict.measured_s == 81.0


def test_nodes_spread_the_gpus_that_the_log_counts(checked):
    run = checked(LOG, nodes=4)
    assert (run.case.settings.nodes, run.case.devices) == (4, 16)


def test_llama_factorys_running_log(checked, tmp_path):
    lines = [{"current_steps": 10 * at, "elapsed_time": f"0:{at:02}:30"} for at in range(1, 6)]
    (tmp_path / "trainer_log.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines) + '{"curr')
    assert checked(tmp_path, "llama-3-1b").verdict.measured_s == 6.0


@pytest.mark.parametrize(
    ("name", "model", "step_s", "devices"),
    [
        ("megatron-gpt2-4xa800-dp4", None, 0.2909, 4),
        ("megatron-gpt2-4xa800-pp4", None, 0.3818, 4),
        ("deepspeed-chat-opt1.3b", "gpt-1.3b", 128 / 171.6, 16),
        ("torchtitan-llama3-8b-8xh100-bf16", "llama-3-8b", 8192 / 6300, 8),
    ],
)
def test_real_logs(checked, data, name, model, step_s, devices):
    run = checked(data / f"logs/{name}.log", model)
    assert (run.verdict.measured_s, run.case.devices) == (pytest.approx(step_s, rel=0.01), devices)


TRAIN = """
import sys, torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
config = LlamaConfig(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2, vocab_size=256)
samples = [{"input_ids": torch.arange(48), "labels": torch.arange(48)}] * 400
arguments = TrainingArguments(
    sys.argv[1], per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=60, use_cpu=True,
    log_level="info",
)
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples)
print(trainer.train().metrics["train_runtime"] / 60)
trainer.save_state(), trainer.save_model(), trainer.create_model_card()
"""


@pytest.mark.frameworks
def test_what_trainer_itself_writes(checked, tmp_path):
    done = subprocess.run([sys.executable, "-c", TRAIN, tmp_path / "out"], capture_output=True, text=True, check=True)
    folder = checked(tmp_path / "out")
    assert folder.verdict.measured_s == pytest.approx(float(done.stdout.split()[-1]))
    assert folder.case.config.sequence == 48
    for run in (folder, checked(done.stderr + done.stdout, str(tmp_path / "out"))):
        assert (run.case.devices, run.case.config.batch, run.case.config.accumulation) == (1, 2, 3)
