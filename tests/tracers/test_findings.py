"""What the tracer finds in one-process loops that know nothing of it: batch, precision, blocks, weights."""

import copy
import functools
import operator
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tracers.recordings import read
from traincast_tracers import graph, progress
from traincast_tracers.recorder import Recorder
from traincast_tracers.script import ScriptWatch
from traincast_tracers.settings import Settings

STEPS = 6


@pytest.fixture
def record(tmp_path):
    """Run `job(SGD)` under the recorder of `traincast trace`."""

    def run(job):
        recorder = Recorder(Settings(str(tmp_path), steps=1, warmup=2, timed_steps=0))
        ScriptWatch(recorder).install()
        try:
            job(torch.optim.SGD)
        finally:
            recorder.close()
        assert recorder.complete
        return read(tmp_path)

    return run


def loop(model, make_loss=None, steps=STEPS):
    def job(kind):
        optimizer = kind([each for each in model.parameters() if each.requires_grad])
        for _ in range(steps):
            (make_loss() if make_loss else model(torch.randn(4, 8)).sum()).backward()
            optimizer.step()

    return job


@pytest.mark.parametrize("loader_under_no_grad", [True, False])
def test_evaluation_in_every_step_is_not_the_batch(record, loader_under_no_grad):
    def job(kind):
        model, held_out = nn.Linear(8, 2), DataLoader(torch.randn(128, 8), batch_size=64)
        optimizer = kind(model.parameters())
        for x in DataLoader(torch.randn(16 * STEPS, 8), batch_size=16):
            model(x).sum().backward()
            optimizer.step()
            with torch.set_grad_enabled(not loader_under_no_grad):
                for y in held_out:
                    with torch.no_grad():
                        model(y)

    record(job).assert_has(batch=16)


def test_two_training_loaders_add_up(record):
    def job(kind):
        model = nn.Linear(8, 2)
        optimizer = kind(model.parameters())
        for pair in zip(*(DataLoader(torch.randn(n * STEPS, 8), batch_size=n) for n in (16, 48)), strict=True):
            sum(model(x).sum() for x in pair).backward()
            optimizer.step()

    record(job).assert_has(batch=64)


def test_megatrons_loop_with_master_weights_and_a_direct_call_of_the_engine_is_traced(record):
    def job(kind):
        model = nn.Linear(8, 2, bias=False).bfloat16()
        master = model.weight.detach().float()
        optimizer = kind([master], momentum=0.9)
        for _ in range(STEPS):
            loss = model(torch.randn(4, 8).bfloat16()).sum()
            options = {"keep_graph": False, "create_graph": False, "allow_unreachable": True, "accumulate_grad": True}
            torch.autograd.Variable._execution_engine.run_backward(
                tensors=(loss,), grad_tensors=(torch.ones_like(loss),), inputs=(), **options
            )
            master.grad, model.weight.grad = model.weight.grad.float(), None
            optimizer.step()

    recording = record(job)
    recording.assert_has(model="Linear", batch=4, precision="bf16", optimizer_bytes=2 * 4 * 16)  # master and momentum
    assert recording.gradient_bytes == 2 * 16


def test_weights_that_are_partitioned_between_passes_still_train_and_count_whole(record):
    """As under DeepSpeed's ZeRO 3, whose parameters are empty except while they are used."""

    def job(kind):
        model = nn.Linear(8, 2, bias=False)
        weight, whole = model.weight, model.weight.data
        weight.ds_shape, master = whole.shape, whole.clone()
        optimizer = kind([master])
        for _ in range(STEPS):
            weight.data = whole
            model(torch.randn(4, 8)).sum().backward()
            master.grad, weight.grad, weight.data = weight.grad, None, torch.empty(0)
            optimizer.step()

    assert record(job).gradient_bytes == 4 * 16


def test_autocast_inside_compiled_code_is_seen(record):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))

    @torch.compile(backend="aot_eager")
    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float().sum()

    record(loop(model, lambda: forward(torch.randn(4, 8)))).assert_has(precision="bf16")


def test_one_convolution_does_not_give_a_transformer_its_precision(record, monkeypatch):
    monkeypatch.setattr(Recorder, "_has_tf32", lambda _: True)  # by default cuDNN then uses it, and cuBLAS does not
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(8, 8), nn.Linear(8, 8))
    record(loop(model)).assert_has(precision="fp32", precisions={"conv": "tf32", "matmul": "fp32"})


class Stack(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.head = nn.Linear(8, 2, bias=False)  # defined first, used last
        self.embed = nn.Linear(8, 8, bias=False)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh()) for _ in range(2))
        self.layers[1].requires_grad_(False)
        self.call = call

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = self.call(layer, x)
        return self.head(x)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_blocks_have_their_weights_and_are_marked_both_ways(record, reentrant):
    def call(layer, x):
        return layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)

    recording = record(loop(Stack(call)))
    blocks = recording.facts["blocks"]
    assert [(b["name"], b["parameter_bytes"], b["frozen_bytes"], b["output_bytes"]) for b in blocks] == [
        ("input", 256, 0, 128),
        ("layers.0", 256, 0, 128),
        ("layers.1", 0, 256, 128),
        ("head", 64, 0, 0),
    ]
    # Each block saves one tensor of 4 x 8 floats, but the first layer saves its input and its output.
    if reentrant is False and not graph.SHOWS_SAVED:
        assert recording.facts["activation_bytes"] is None
        assert "activations are left out" in recording.facts["notes"][0]
    else:
        assert recording.facts["activation_bytes"] == sum(block["activation_bytes"] for block in blocks) == 4 * 128
    marks = [span["name"].removeprefix("traincast::") for span in recording.spans("traincast::(for|back)ward#")]
    assert marks == ["forward#1", "forward#2", "forward#3", "backward#2", "backward#1", "backward#0"]


def test_a_layer_that_checkpoints_its_own_forward_keeps_its_input(record):
    model = Stack(lambda layer, x: layer(x))
    for layer in model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    assert [block["activation_bytes"] for block in record(loop(model)).facts["blocks"][1:3]] == [128, 128]


def test_a_model_of_tokens_knows_their_number(record):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8))
    record(loop(model, lambda: model(torch.randint(10, (4, 32))).sum())).assert_has(batch=4, sequence=32)


def test_a_model_in_chunks_with_a_backward_call_for_each_is_one_pass(record):
    chunks = [nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2))) for _ in range(4)]
    weights = [weight for chunk in chunks for weight in chunk.parameters()]

    def job(kind):
        optimizer = kind([weight.detach().clone() for weight in weights])
        for _ in range(STEPS):
            inputs, outputs, gradient = [], [torch.randn(16, 8)], torch.ones(16, 8)
            for chunk in chunks:
                inputs.append(outputs[-1].detach().requires_grad_())
                outputs.append(chunk(inputs[-1]))
            for given, output in zip(inputs[::-1], outputs[:0:-1], strict=True):
                torch.autograd.backward(output, gradient)
                gradient = given.grad
            optimizer.step()

    recording = record(job)
    recording.assert_has(batch=16, accumulation=1)
    assert (recording.gradient_bytes, len(recording.facts["blocks"])) == (4 * 8 * 72, 10)


@pytest.mark.parametrize("replays_show", [True, False])
def test_passes_that_are_replayed_from_a_graph_are_counted_or_said_to_be_unknown(record, monkeypatch, replays_show):
    methods = dict.fromkeys(("capture_begin", "capture_end", "replay"), lambda _own: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), methods))
    model = nn.Linear(8, 8)

    def job(kind):
        optimizer, cuda_graph = kind(model.parameters()), torch.cuda.CUDAGraph()
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        cuda_graph.capture_begin()
        model(torch.randn(4, 8)).sum().backward()
        cuda_graph.capture_end()
        for _ in range(STEPS):
            for _ in range(3 * replays_show):
                cuda_graph.replay()
            optimizer.step()

    recording = record(job)
    recording.assert_has(batch=12 if replays_show else None, complete=replays_show)
    assert recording.facts["accumulation"] == (3 if replays_show else 1)
    assert ("CUDA graph" if replays_show else "not known") in recording.facts["notes"][0]


def test_megatrons_fsdp_is_not_taken_for_torchs(record):
    class FullyShardedDataParallel(nn.Module):
        def __init__(self):
            super().__init__()
            self.module, self.forward = nn.Linear(8, 8), lambda x: self.module(x)
            self.ddp_config = SimpleNamespace(
                grad_reduce_in_fp32=True, use_distributed_optimizer=True, data_parallel_sharding_strategy="optim_grads"
            )

    record(loop(FullyShardedDataParallel())).assert_has(wrapper="megatron", zero_stage=2, model="Linear")


def test_a_jobs_idle_profiler_adds_no_step_marks(record):
    model = nn.Linear(8, 8)

    def job(kind):
        optimizer = kind(model.parameters())
        with torch.profiler.profile(schedule=torch.profiler.schedule(wait=100, warmup=1, active=1)) as own:
            for _ in range(STEPS):
                model(torch.randn(4, 8)).sum().backward()
                own.step()
                own.step()
                optimizer.step()

    assert [step["name"] for step in record(job).spans("ProfilerStep#")] == ["ProfilerStep#3"]


def test_an_optimiser_that_steps_others_has_their_state(record):
    model = nn.Linear(8, 8, bias=False)

    def job(kind):
        inner = kind(model.parameters(), momentum=0.9)

        class Container(torch.optim.Optimizer):
            def step(self):
                inner.step()

        outer = Container(model.parameters(), {})
        for _ in range(STEPS):
            model(torch.randn(4, 8)).sum().backward()
            outer.step()

    record(job).assert_has(optimizer_bytes=4 * 64)


def test_a_model_that_runs_a_layer_twice_has_no_blocks(record):
    record(loop(Stack(lambda layer, x: layer(layer(x))))).assert_has(blocks=[])


def test_warm_up_lasts_while_the_scaler_tells_a_fused_optimiser_to_skip(record):
    def job(kind):
        model, scaler = nn.Linear(8, 2), torch.amp.GradScaler("cpu")
        optimizer = kind(model.parameters(), fused=True)
        for step in range(12):
            scaler.scale(model(torch.randn(4, 8)).sum() * (torch.inf if step < 5 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    # Step 5 is the first that updates, and step 6 primes the profiler.
    assert [span["name"] for span in record(job).spans("ProfilerStep")] == ["ProfilerStep#7"]


def test_a_slow_recording_shows_its_progress(record, monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_S", 0)
    record(loop(nn.Linear(8, 2)))
    assert capsys.readouterr().err.count("recording: step 2 of 4") == 1


def test_a_model_can_be_copied_and_pickled_in_any_step(record):
    model, x = Stack(operator.call), torch.randn(4, 8)

    def loss():
        content = pickle.dumps(model)
        assert b"traincast" not in content
        with torch.no_grad():
            assert pickle.loads(content)(x).equal(copy.deepcopy(model)(x))
        return model(x).sum()

    assert len(record(loop(model, loss)).facts["blocks"]) == 4
