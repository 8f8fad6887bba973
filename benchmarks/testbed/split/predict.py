"""Predicts a case from its layers' stated times and sizes, and a two-node benchmark. Nothing here reads a run."""

from benchmarks.testbed.predict import calibrated
from benchmarks.testbed.split.cases import ACTIVATION_BYTES, FORWARD_S, GRADIENT_BYTES, LAYERS, SplitCase
from benchmarks.testbed.store import Store

from traincast.config.settings import Settings
from traincast.devices.op import Op
from traincast.network.load import load_topology
from traincast.predict.prediction import Prediction, predict
from traincast.strategies.build import place
from traincast.workloads.workload import Block, Exchange, Gradient, Provenance, Sharding, Traced, Workload


def workload_of(case: SplitCase) -> Workload:
    ops = [Op("half", "forward", "other", FORWARD_S / 2)] * 2 * LAYERS + [
        Op("half", "backward", "other", FORWARD_S)
    ] * 2 * LAYERS
    sizes = {"parameter_bytes": GRADIENT_BYTES, "output_bytes": ACTIVATION_BYTES}
    blocks = [
        Block(f"layers.{at}", (2 * at, 2 * at + 2), (len(ops) - 2 * at - 2, len(ops) - 2 * at), **sizes)
        for at in range(LAYERS)
    ]
    exchanges = [Exchange(case.exchange, ACTIVATION_BYTES, at, at + 1, "tp") for at in range(0, len(ops), 2)]
    return Workload(
        case.name,
        "cpu",
        tuple(ops),
        tuple(Gradient(GRADIENT_BYTES, block.backward[1] - 1) for block in reversed(blocks)),
        Provenance("measured", "Sleeps of a stated length."),
        exchanges=tuple(exchanges) if case.exchange else (),
        jitter=0.0,
        traced=Traced(library="gloo"),
        blocks=tuple(blocks),
        sharding=Sharding(tp=case.nodes if case.exchange else 1),
    )


def predicted(case: SplitCase, store: Store) -> Prediction:
    """PyTorch's pipeline stages wait for their transfers. A sleep does not miss the CPU time that gloo takes."""
    settings = Settings(
        pp=case.pp,
        schedule=case.schedule,
        accumulation=case.microbatches,
        pp_overlap=False,
        bucket_size="1 MiB",
        gradient_as_bucket_view=True,
        overlap_slowdown=1,
    )
    topology = load_topology(calibrated(store.bench(case.gbit)))
    return predict(place(workload_of(case), settings, topology, case.nodes), with_interval=False)
