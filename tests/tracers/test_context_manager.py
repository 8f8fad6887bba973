"""`Tracer`, and what happens to a job when the tracer itself fails."""

import errno
import signal
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import dataloader

from tracers.recordings import read
from traincast_tracers import Tracer, counters, graph, loaders, output, timing


def train(folder=None, *, each_step=lambda step: None, steps=12):
    """Return the weights after training, under a Tracer if there is a `folder`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def loop(end_step):
        for step, x in enumerate(dataloader.DataLoader(torch.randn(8 * steps, 16), batch_size=8, shuffle=True)):
            each_step(step)
            optimizer.zero_grad()
            model(x).sum().div(100).backward()
            optimizer.step()
            end_step()

    if folder is None:
        loop(lambda: None)
    else:
        with Tracer(folder, model, steps=2, timed_steps=2) as tracer:
            loop(tracer.step)
        assert tracer.done
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
    assert not any(module._forward_pre_hooks for module in model.modules())
    return [parameter.tolist() for parameter in model.parameters()]


def shared_state():
    patched = torch.autograd.backward, dataloader._BaseDataLoaderIter.__next__, signal.getsignal(signal.SIGTERM)
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("traincast")]
    return patched, ours, torch.autograd._profiler_enabled()


def test_a_loop_is_recorded_and_the_process_is_left_as_it_was(tmp_path):
    before, during = shared_state(), []
    (tmp_path / "rank1.traincast.json").write_text("left by a run of two ranks")
    (tmp_path / "notes.txt").write_text("the user's")
    assert train(tmp_path, each_step=lambda step: during.append(shared_state())) == train()
    assert during[5] != before
    assert during[-1] == before == shared_state()  # even before the block ends
    recording = read(tmp_path)
    # Backward needs the input, the ReLU's output (once, though two layers save it) and the divisor.
    saved = 4 * (8 * 16 + 8 * 32) + 8
    recording.assert_has(complete=True, batch=8, activation_bytes=saved, optimizer_bytes=recording.gradient_bytes)
    assert recording.counts("traincast::gradient#") == [4, 4]
    assert {path.name for path in tmp_path.glob("*.*")} == {
        "notes.txt",
        "rank0.pt.trace.json.gz",
        "rank0.traincast.json",
    }
    assert (tmp_path / "earlier-1/rank1.traincast.json").read_text() == "left by a run of two ranks"


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (counters.Sampler, "__init__"),
        (graph, "nodes"),
        (loaders.Loaders, "took"),
        (torch.profiler.profile, "prepare_trace"),
        (torch.profiler.profile, "export_chrome_trace"),
        (output, "write_summary"),
        (timing.Stopwatch, "gradient_ready"),
    ],
)
def test_a_fault_in_the_tracer_warns_once_and_training_is_unchanged(owner, name, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = shared_state()
    monkeypatch.setattr(owner, name, fail)
    assert train(tmp_path) == train()
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith("traincast: warning:")
    assert "No space left" in warning
    assert shared_state() == before
    assert not list(tmp_path.glob(".*"))


def test_an_exception_passes_through_and_the_steps_before_it_are_kept(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, each_step=lambda step: 1 / (step - 5))
    recording = read(tmp_path)
    assert recording.counts("Optimizer.step#") == [1]
    assert not recording.facts["complete"]


def test_a_job_too_short_to_record_is_told_how_many_steps_it_takes(tmp_path, capsys):
    train(tmp_path, steps=3)
    assert "after 3 of the 10 steps" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("starts", "recorded"), [(1, ["ProfilerStep#9", "ProfilerStep#10"]), (5, ["ProfilerStep#4"])])
def test_the_jobs_own_profiler_comes_first(starts, recorded, tmp_path):
    own = torch.profiler.profile()
    train(tmp_path, each_step=lambda step: {starts: own.start, 7: own.stop}.get(step, lambda: None)(), steps=16)
    assert sum(event.name.startswith("Optimizer.step#") for event in own.events()) == 7 - starts
    assert [step["name"] for step in read(tmp_path).spans("ProfilerStep#")] == recorded


def test_bad_arguments_are_refused_before_training(tmp_path):
    with pytest.raises(ValueError, match="steps"):
        Tracer(tmp_path, nn.Linear(1, 1), steps=0)
    with pytest.raises(ValueError, match="Module"):
        Tracer(tmp_path, [])
