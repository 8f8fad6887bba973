"""The job that is simulated for a trace, on nodes of one device."""

from traincast.config.settings import Settings
from traincast.files.document import Document
from traincast.network.load import to_topology
from traincast.predict.prediction import predict
from traincast.predict.traced_traffic import bytes_sent
from traincast.strategies.build import build_program, place
from traincast.workloads.load import load_workload

CLUSTER = {"node": {"devices": 1}, "network": {"shape": "switch", "link": "infiniband-hdr"}}


def job_of(trace, ranks, **settings):
    return place(load_workload(trace), Settings(**settings), to_topology(Document(CLUSTER, "test")), ranks)


def simulated(trace, ranks, **settings):
    """Return a rank's bytes by operation, and the prediction's notes as one text."""
    job = job_of(trace, ranks, **settings)
    return bytes_sent(build_program(job)), " ".join(predict(job, with_interval=False).notes)
