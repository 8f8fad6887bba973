"""Sharded jobs on four ranks, for `make test-old-torch`. Earlier releases' own pipelines do not start on gloo."""

import sys

from tracers.recordings import JOBS, read, run

WRAPPERS = {"zero_redundancy": "zero-redundancy", "fsdp1": "fsdp1", "fsdp2_mixed": "fsdp2"}


def test_sharded_jobs_are_recorded_with_the_whole_models_sizes(tmp_path):
    run(sys.executable, JOBS / "parallel.py", tmp_path, *WRAPPERS)
    for style, wrapper in WRAPPERS.items():
        recording = read(tmp_path / style)
        recording.assert_has(wrapper=wrapper, shard_ranks=4, complete=True)
        assert recording.gradient_bytes == 7 * 4 * 32 * 32
