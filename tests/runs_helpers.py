"""Reading run folders in tests."""

import json

import pyarrow.parquet as pq


def metrics(run):
    """Without the timings."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if not key.startswith("seconds")} for line in lines]


def assert_same_run(run, unbroken):
    assert metrics(run) == metrics(unbroken)
    assert pq.read_table(run / "rollouts").equals(pq.read_table(unbroken / "rollouts"))
    last = max((unbroken / "checkpoints").iterdir())
    # Not shards: any rank may write a tensor that all hold.
    for file in [*last.glob("*/*.*"), *unbroken.glob("*/model.safetensors")]:
        assert (run / file.relative_to(unbroken)).read_bytes() == file.read_bytes(), file
