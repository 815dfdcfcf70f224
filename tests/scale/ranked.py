"""One of several ranks, which meet through a file: python ranked.py STORE RANK COUNT JOBS.json

It runs each job, and notes how it ended in OUT.rank-N.json.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stridewise
from stridewise.engine.weights import gathered, is_sharded


@contextmanager
def gradients():
    """What each update of a model is made from: its norm is never clipped in these tests."""
    seen = []

    def note(optimizer, *_):
        if isinstance(optimizer, torch.optim.AdamW):
            weights = [weight for kind in optimizer.param_groups for weight in kind["params"]]
            seen.append(([gathered(w.grad).cpu().clone() for w in weights], any(map(is_sharded, weights))))

    with register_optimizer_step_pre_hook(note):
        yield seen


def run(job, name):
    """`{rank}` in a setting differs from rank to rank."""
    job = json.loads(json.dumps(job).replace("{rank}", name))
    with gradients() as seen:
        try:
            getattr(stridewise, job.get("command", "train"))(out=job["out"], settings=job["settings"])
            error = None
        except (stridewise.InputError, stridewise.RunError) as failure:
            error = f"{type(failure).__name__}: {failure}"
    Path(f"{job['out']}.{name}.json").write_text(json.dumps(error))
    torch.save(seen, f"{job['out']}.{name}.pt")


if __name__ == "__main__":
    store, rank, count, jobs = sys.argv[1:]
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, f"file://{store}", rank=int(rank), world_size=int(count))
    for job in json.loads(Path(jobs).read_text()):
        run(job, rank)
    torch.distributed.destroy_process_group()
