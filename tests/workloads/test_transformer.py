"""The analytic transformers, against published sizes and a real torch model."""

import pytest

from traincast.errors import InputError
from traincast.workloads.load import load_workload


@pytest.mark.parametrize(
    ("name", "parameters", "tensors"),
    [
        ("bert-base", 110_106_428, 206),  # with both pre-training heads
        ("BERT_large", 336_226_108, 398),
        ("gpt-125m:sequence=1024", 124_439_808, 148),  # GPT-2
    ],
)
def test_known_models_have_their_published_parameter_counts(name, parameters, tensors):
    workload = load_workload(name)
    assert (workload.gradient_bytes, workload.optimizer_bytes) == (4 * parameters, 8 * parameters)
    assert len({gradient.name for gradient in workload.gradients}) == tensors


@pytest.mark.parametrize(
    ("name", "billions"), [("mpt-350m", 0.35), ("gpt-1.3b", 1.3), ("gpt-7b", 7), ("gpt-175b", 175)]
)
def test_a_named_size_is_about_its_name(name, billions):
    assert load_workload(name, precision="fp32").gradient_bytes / 4e9 == pytest.approx(billions, rel=0.06)


def test_gradients_come_last_layer_first_and_the_shared_embedding_last():
    workload = load_workload("gpt-125m")
    names, ready = [g.name for g in workload.gradients], [g.ready_after for g in workload.gradients]
    assert names.index("layers.11.mlp.up.weight") < names.index("layers.3.mlp.up.weight")
    assert names[-1] == "embeddings.token.weight"
    assert ready == sorted(ready)
    assert {workload.ops[index].phase for index in ready} == {"backward"}


def test_flops_and_saved_activations_match_a_torch_model():
    torch = pytest.importorskip("torch")
    from torch.nn import functional
    from torch.utils.flop_counter import FlopCounterMode

    nn, batch, length, hidden, heads, vocabulary = torch.nn, 3, 16, 32, 2, 100
    tokens, positions, final = nn.Embedding(vocabulary, hidden), nn.Embedding(length, hidden), nn.LayerNorm(hidden)
    before = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden))
    after = nn.Linear(hidden, hidden)
    mlp = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden))
    parameters = list(nn.ModuleList([tokens, positions, final, before, after, mlp]).parameters())
    text, saved = torch.zeros(batch, length, dtype=torch.long), {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        x = tokens(text) + positions(torch.arange(length))
        q, k, v = before(x).view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        x = x + after(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        x = x + mlp(x)
        functional.cross_entropy(functional.linear(final(x), tokens.weight).flatten(0, 1), text.flatten()).backward()
    activations = sum(saved.values()) - sum(saved.get(p.untyped_storage().data_ptr(), 0) for p in parameters)
    products = sum(n for op, n in counter.get_flop_counts()["Global"].items() if str(op).endswith("mm"))

    name = f"gpt:layers=1,hidden={hidden},heads={heads},sequence={length},vocabulary={vocabulary}"
    workload = load_workload(name, batch=batch, precision="fp32")
    assert sorted(g.bytes for g in workload.gradients) == sorted(4 * p.numel() for p in parameters)
    assert sum(op.flops for op in workload.ops if op.kind == "matmul") == products
    assert workload.activation_bytes == pytest.approx(activations, rel=0.03)


def test_gpt_trains_in_the_devices_own_16_bit_type_by_default():
    assert [load_workload("gpt-125m", device=gpu).precision for gpu in ("v100", "h100")] == ["fp16", "bf16"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpt:layer=2", 'did you mean "layers"'),
        ("gpt:layers=0", "from 1 to 1,024"),
        ("gpt:layers=1e9", "from 1 to 1,024"),
        ("gpt:layers=2,layers=3", "given twice"),
        ("gpt:hidden=100,heads=3", "multiple of heads"),
        ("gpt-8b", 'did you mean "gpt-'),
    ],
)
def test_bad_dimensions_are_refused(name, message):
    with pytest.raises(InputError, match=message):
        load_workload(name)
