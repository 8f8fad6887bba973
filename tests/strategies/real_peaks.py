"""Print the peak of the tensors that the real frameworks keep alive, for each job of a JSON list on standard input.

transformers' own models train for two steps. A job is a config.json and traincast's settings. Trainer needs real
tensors, so its models are small, and its ranks meet over gloo; the others are fake, and have their real sizes.
"""

import gc
import json
import os
import sys
import tempfile
import weakref
from contextlib import nullcontext
from unittest.mock import patch

from gloo_trainers import as_if_on_gpus, run_forked  # isort: skip; it sets the environment that DeepSpeed reads
import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

STEPS = 2


class Lifetimes(TorchDispatchMode):
    """Counts each storage from the operation that makes it until it is freed, and knows nothing of what it is for."""

    def __init__(self):
        super().__init__()
        self.sizes, self.held, self.peak = {}, 0, 0

    def note(self, storage):
        key = storage._cdata
        if key not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        self.held += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.held)

    def _forget(self, key):
        self.held -= self.sizes.pop(key)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is DTensor for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is self.fake:  # not DTensor's own trials
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.device.type == "cpu":
                    self.note(tensor.untyped_storage())
        return result

    def following_resizes(self):
        resize = torch.UntypedStorage.resize_
        return patch.object(torch.UntypedStorage, "resize_", lambda own, size: (resize(own, size), self.note(own))[0])


def model_of(config, settings):
    """PEFT cannot convert fake weights, so the model is built with none, and then given some."""
    with unset_fake_temporarily(), torch.device("meta"):
        model = _built(config, settings)
    made = {}
    for module in model.modules():
        for name, one in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            full = made.get(one)
            if full is None:
                full = torch.full(one.shape, 0.01, dtype=one.dtype)
                made[one] = full = torch.nn.Parameter(full, one.requires_grad) if name in module._parameters else full
            setattr(module, name, full)
    return model


def _built(config, settings):
    in_16_bits = settings.get("state_precision") == "bf16" or settings.get("lora_rank")
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config, use_cache=False),
        dtype=torch.bfloat16 if in_16_bits else torch.float32,
        attn_implementation="eager" if settings.get("attention") == "standard" else "sdpa",
    )
    if settings.get("recompute") == "full":
        model.gradient_checkpointing_enable({"use_reentrant": False})
        layers = model.model.layers
        for layer in layers[round(len(layers) * settings.get("recompute_share", 1)) :]:
            layer.gradient_checkpointing = False
    if rank := settings.get("lora_rank"):
        import peft

        only = [f"{part}_proj" for part in "qkvo"] if settings.get("lora_targets") == "attention" else "all-linear"
        adapters = peft.LoraConfig(r=rank, target_modules=only)
        peft.inject_adapter_in_model(adapters, model)
        for weight in (one for one in model.parameters() if one.requires_grad):
            weight.data = weight.data.to(torch.bfloat16 if settings.get("state_precision") == "bf16" else torch.float32)
    return model.train()


def optimizers_of(model, settings):
    weights = [one for one in model.parameters() if one.requires_grad]
    match settings.get("optimizer", "adamw"):
        case "adamw":
            return [torch.optim.AdamW(weights, **{"fused" if settings["fused_optimizer"] else "foreach": True})]
        case "sgd":
            return [torch.optim.SGD(weights, momentum=0.9, foreach=True)]
        case "adafactor":
            return [transformers.Adafactor(weights, lr=1e-3, relative_step=False, scale_parameter=False)]
        case "muon":
            matrices = {one for one in model.model.layers.parameters() if one.ndim == 2}
            rest = [one for one in weights if one not in matrices]
            return [torch.optim.Muon(list(matrices)), torch.optim.AdamW(rest, fused=True)]


def chunked_backward(model, tokens, precision):
    """The output layer, the loss and their backward pass take an eighth of the tokens at a time."""
    with precision():
        hidden = model.model(tokens).last_hidden_state.flatten(0, 1)
    cut = hidden.detach().requires_grad_()
    for part, labels in zip(cut.chunk(8), tokens.flatten().chunk(8), strict=True):
        with precision():
            loss = torch.nn.functional.cross_entropy(model.lm_head(part).float(), labels)
        loss.backward()
    hidden.backward(cut.grad)


def train_in_a_loop(config, settings, tokens, started):
    """Alone, or sharded as Accelerate does it: a unit for each layer, and one for the rest."""
    model, is_sharded = model_of(config, settings), settings.get("strategy") == "fsdp"
    if is_sharded:
        policy = MixedPrecisionPolicy(torch.bfloat16, {16: torch.bfloat16, 32: torch.float32}[settings["reduce_bits"]])
        with unset_fake_temporarily():
            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=settings["zero_stage"] == 3)
        fully_shard(model, mesh=mesh, mp_policy=policy)
    optimizers, passes = optimizers_of(model, settings), settings.get("accumulation", 1)

    def precision():
        return torch.autocast("cpu", torch.bfloat16, enabled=not is_sharded)

    for _ in range(STEPS):
        started()  # DTensor tries each operation out at its whole size, the first time
        for at in range(passes):
            if is_sharded:
                model.set_requires_gradient_sync(at == passes - 1)
            if settings.get("loss") == "chunked":
                chunked_backward(model, tokens, precision)
                continue
            with precision():
                loss = model(tokens, labels=tokens).loss
            loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def train_with_trainer(config, settings, tokens, started):
    """On DDP, FSDP or DeepSpeed, with Trainer's own defaults."""
    passes, wrapper = settings.get("accumulation", 1), {}
    if settings["framework"] == "deepspeed":
        zero = {"stage": settings["zero_stage"], "reduce_bucket_size": config["hidden_size"] ** 2}
        zero = {"zero_optimization": zero, "bf16": {"enabled": True}, "zero_allow_untested_optimizer": True}
        auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        wrapper = {"deepspeed": zero | auto}
    elif settings.get("strategy") == "fsdp":
        wrapper = {"fsdp": True}
    os.environ |= {"WRAPPED": "yes" if wrapper else "", "ACCELERATE_TORCH_DEVICE": "cpu"}
    transformers.TrainingArguments._validate_args = lambda self: None  # it refuses bf16 where it finds no GPU

    class Start(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            gc.collect()
            started()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=len(tokens),
            gradient_accumulation_steps=passes,
            bf16=True,
            use_cpu=not wrapper,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **wrapper,
        )
        samples = [{"input_ids": tokens[0], "labels": tokens[0]}] * (
            STEPS * passes * len(tokens) * dist.get_world_size()
        )
        transformers.Trainer(_built(config, settings), arguments, train_dataset=samples, callbacks=[Start()]).train()


def peak(job):
    settings, lifetimes = job["settings"], Lifetimes()
    lifetimes.fake = None if job["trainer"] else FakeTensorMode(allow_non_fake_inputs=True)

    def started():
        lifetimes.peak = lifetimes.held

    # transformers cannot look at fake tokens, and makes a mask as if they were padded.
    unpadded = patch.multiple(masking_utils, is_tracing=lambda *_: False, find_packed_sequence_indices=lambda _: None)
    with (
        nullcontext() if "padding" in settings else unpadded,
        lifetimes.fake or nullcontext(),
        lifetimes.following_resizes(),
        lifetimes,
    ):
        tokens = torch.zeros(settings["batch"], settings["sequence"], dtype=torch.long)
        (train_with_trainer if job["trainer"] else train_in_a_loop)(job["config"], settings, tokens, started)
    return lifetimes.peak


def run_rank(jobs, rank, store):
    """Fake tensors need only one rank, of a process group that sends nothing."""
    ranks = jobs[0]["settings"]["devices_per_node"] if store else 8
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) | {"MASTER_ADDR": "127.0.0.1"}
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    where = (
        {"backend": "gloo", "init_method": f"file://{store}"} if store else {"backend": "fake", "store": FakeStore()}
    )
    dist.init_process_group(**where, rank=rank, world_size=ranks)
    for job in jobs:
        size = peak(job)
        if rank == 0:
            print("peak", size, job["name"], flush=True)
    if store:
        dist.barrier()


def run_ranks(jobs, count, store=None):
    run_forked(run_rank, [(jobs, at, store) for at in range(count)], timeout_s=600)


if __name__ == "__main__":
    torch.set_num_threads(1)
    as_if_on_gpus()
    asked = json.load(sys.stdin)
    run_ranks([job for job in asked if not job["trainer"]], 1)
    for job in (job for job in asked if job["trainer"]):
        with tempfile.TemporaryDirectory() as folder:
            run_ranks([job], job["settings"]["devices_per_node"], f"{folder}/store")
