"""Ordinary scripts on Hugging Face's libraries.

`python hugging_face.py STYLE CONFIG.json TOKENS` runs one. With several such triples, each is recorded on fake tensors
into the folder STYLE-CONFIG, so that the libraries are imported once.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

ONE_SAMPLE = {
    "per_device_train_batch_size": 1,
    "bf16": True,
    "max_steps": 3,
    "report_to": "none",
    "save_strategy": "no",
}


def build(config, dtype):
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config), dtype=dtype)


def train(model, tokens, arguments):
    data = [{"input_ids": words, "labels": words} for words in torch.randint(3, 1000, (64, int(tokens)))]
    Trainer(model=model, train_dataset=data, args=arguments).train()


def full(config, tokens):
    train(build(config, torch.float32), tokens, TrainingArguments("out", **ONE_SAMPLE))


def checkpointed(config, tokens):
    train(build(config, torch.bfloat16), tokens, TrainingArguments("out", gradient_checkpointing=True, **ONE_SAMPLE))


def lora(config, tokens):
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(build(config, torch.bfloat16), adapters)
    train(model, tokens, TrainingArguments("out", gradient_checkpointing=True, **ONE_SAMPLE))


def zero3(config, tokens):
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    deepspeed = dict.fromkeys(sizes, "auto") | {"zero_optimization": {"stage": 3}, "bf16": {"enabled": "auto"}}
    deepspeed["optimizer"] = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    arguments = TrainingArguments("out", gradient_accumulation_steps=2, deepspeed=deepspeed, **ONE_SAMPLE)
    train(build(config, torch.bfloat16), tokens, arguments)


def sft(config, tokens):
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from trl import SFTTrainer

    words = Tokenizer(models.WordLevel({"<eos>": 0, "<pad>": 1, "a": 2}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<pad>")
    texts = Dataset.from_dict({"text": ["a " * (int(tokens) - 1)] * 32})
    SFTTrainer(build(config, torch.bfloat16), train_dataset=texts, processing_class=tokenizer).train()


if __name__ == "__main__" and len(sys.argv) == 4:
    globals()[sys.argv[1]](*sys.argv[2:])
elif __name__ == "__main__":
    from traincast_tracers import FakeTracer

    for style, config, tokens in zip(*(sys.argv[at::3] for at in (1, 2, 3)), strict=True):
        with FakeTracer(f"{style}-{config.removesuffix('.json')}"):
            globals()[style](config, tokens)
