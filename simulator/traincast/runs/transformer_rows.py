"""A row of a transformer table: its model's shape, and the usual values for what its source does not state."""

from typing import Any

from traincast.runs.cells import YES_NO, Cells
from traincast.runs.columns import WORDS

# Tokens in a micro-batch that a row leaves out, as in NVIDIA's recipes with stages or experts; else twice that.
USUAL_PASS_TOKENS = 4096
USUAL_TOP_K = 2  # Mixtral's
MOST_CHUNK_LAYERS = 4  # in a chunk of an interleaved pipeline that a row leaves open, as in those recipes


def transformer_job(cells: Cells, stated: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return a name for the model's shape, and the settings with the row's gaps filled. Raises InputError."""
    cells.text("model")
    usual = {"attention": "flash", "precision": "the GPU's 16-bit type", "recompute": "none"}
    usual |= {"cp_method": "ring"} if _ways(cells, "cp") > 1 else {}
    usual |= {"schedule": "1f1b, interleaved if there are virtual stages"} if _ways(cells, "pp") > 1 else {}
    for column, default in usual.items():
        if column not in stated:
            cells.assume(column, default)
            if cells.text(column):
                cells.guessed.add("setting")
    if any(column in WORDS for column in cells.unread() if column not in ("framework", "cp_method", "schedule")):
        cells.guessed.add("setting")
    if "framework" not in stated:
        cells.assume("framework", "the general defaults" if cells.text("framework") else "the model's usual one")
        stated = stated | ({"framework": "other"} if cells.text("framework") else {})
    cells.read |= {"cp_method", "schedule"}
    if cells.text("experts") and "routing" not in stated and stated.get("framework", "megatron") == "megatron":
        cells.assume("routing", "balanced, as in Megatron's published benchmarks")
        stated = stated | {"routing": "balanced"}
    return _shape(cells), stated | _unstated_layout(cells, stated)


def _ways(cells: Cells, axis: str) -> int:
    return cells.count(axis) or 1


def _shape(cells: Cells) -> str:
    """A gated model is taken to be built like Llama, and any other like GPT-3."""
    hidden, heads = cells.row.count("hidden"), cells.row.count("heads")
    gated, experts = cells.meaning("gated", YES_NO), cells.count("experts", zero=True)
    if gated is None:
        cells.assume("gated", "no")
    usual = {"ffn": "4 x hidden"} | dict.fromkeys(("vocab", "sequence"), "Llama's" if gated else "GPT-3's")
    for column, default in (usual | ({"top_k": USUAL_TOP_K} if experts else {})).items():
        if not cells.text(column):
            cells.assume(column, default)
    ffn, tied = cells.count("ffn") or 4 * hidden, cells.meaning("tied_embeddings", YES_NO)
    keys = {column: cells.count(column) for column in ("layers", "hidden", "heads", "sequence")}
    keys |= {"kv_heads": cells.count("kv_heads") or heads, "vocabulary": cells.count("vocab")}
    keys |= {"ffn": cells.count("dense_ffn") or ffn, "tied": None if tied is None else int(tied)}
    head_dim = cells.count("head_dim") or hidden // heads
    keys |= {"latent": 1} if cells.meaning("latent_attention", YES_NO) else {"head_dim": head_dim}
    if experts:
        keys |= {"experts": experts, "expert_ffn": ffn, "top_k": cells.count("top_k") or USUAL_TOP_K}
        keys |= {column: cells.count(column, zero=True) for column in ("shared_ffn", "dense_layers")}
    changes = ",".join(f"{key}={value}" for key, value in keys.items() if value is not None)
    return f"{'llama' if gated else 'gpt'}:{changes}"


def _unstated_layout(cells: Cells, stated: dict[str, Any]) -> dict[str, Any]:
    """Return the micro-batch and the virtual stages that a published run likeliest had, where it states none."""
    tp, pp, cp = (_ways(cells, axis) for axis in ("tp", "pp", "cp"))
    gpus, dp, values = cells.row.count("gpus"), cells.count("dp"), {}
    if dp and tp * pp * cp * dp != gpus:
        cells.notes.append(f"dp: tp x pp x cp x dp is not the {gpus:,} GPUs, so data parallelism took all that remain")
    share = max(1, cells.row.count("global_batch") * tp * pp * cp // gpus)
    if not (batch := stated.get("batch")):
        tokens = USUAL_PASS_TOKENS * cp * (1 if pp > 1 or cells.text("experts") else 2)
        most = max(1, min(share // pp, USUAL_PASS_TOKENS, tokens // (cells.count("sequence") or USUAL_PASS_TOKENS)))
        values["batch"] = batch = max(size for size in range(1, most + 1) if share % size == 0)
        cells.assume("micro_batch", batch)
    may_interleave = "virtual_stages" not in stated and stated.get("schedule") in (None, "interleaved")
    if pp > 1 and may_interleave and share // batch % pp == 0:
        layers = cells.row.count("layers") // pp
        sizes = [size for size in range(1, MOST_CHUNK_LAYERS + 1) if layers % size == 0 and size < layers]
        values["virtual_stages"] = layers // max(sizes, default=layers or 1) or 1
        cells.assume("virtual_stages", values["virtual_stages"])
    return values
