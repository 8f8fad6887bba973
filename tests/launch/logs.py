"""Logs in each framework's format, from the statements that print them."""

from datetime import datetime, timedelta

LLAMA_8B = {
    "num_layers": 32, "hidden_size": 4096, "ffn_hidden_size": 14336, "num_attention_heads": 32, "swiglu": True,
    "group_query_attention": True, "num_query_groups": 8, "position_embedding_type": "rope", "hidden_dropout": 0.0,
    "normalization": "RMSNorm", "untie_embeddings_and_output_weights": True, "add_bias_linear": False, "bf16": True,
    "vocab_size": 128256, "seq_length": 4096, "micro_batch_size": 1, "global_batch_size": 64, "world_size": 16,
    "tensor_model_parallel_size": 2, "use_distributed_optimizer": True, "overlap_grad_reduce": False, "fp8": None,
    "recompute_granularity": None, "attention_backend": "AttnBackend.auto", "num_experts": None,
}  # fmt: skip


def megatron_arguments(**changes):
    lines = [f"  {key} {'.' * (48 - len(key))} {value}" for key, value in sorted((LLAMA_8B | changes).items())]
    return "\n".join([f"{'-' * 24} arguments {'-' * 24}", *lines, f"{'-' * 20} end of arguments {'-' * 21}\n"])


def megatron_steps(times_s, first=1, batch=64):
    return "".join(
        f" [2025-03-01 10:00:00] iteration {step:8d}/{5000:8d} | consumed samples: {step * batch:12d} | elapsed time "
        f"per iteration (ms): {time_s * 1e3:.1f} | learning rate: 1.0E-04 | global batch size: {batch:5d} |\n"
        for step, time_s in enumerate(times_s, first)
    )


def torchtitan_steps(tokens_per_s, step_s, ranks=2):
    start = datetime(2026, 5, 1)
    return "".join(
        f"[rank{rank}]:[titan] {start + timedelta(seconds=step * step_s):%Y-%m-%d %H:%M:%S,%f} - root - INFO - "
        f"\x1b[31mstep: {step:2}  \x1b[32mloss:  7.1000  \x1b[38;2;180;60;0mgrad_norm:  1.5000  \x1b[36mmemory: "
        f"{40 + rank:5.2f}GiB(50.00%)  \x1b[34mtps: {tokens_per_s // (9 if step == 1 else 1):,}  tflops: 3\x1b[39m\n"
        for step in (1, 10, 20, 30, 40)
        for rank in range(ranks)
    )


def bar(title, total, steps, rate):
    return "".join(f"\r{title}{step * 100 // total:3}%|██  | {step}/{total} [00:10<01:00, {rate}]" for step in steps)
