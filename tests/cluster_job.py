"""Averages several times, before, inside and after its own process group: `python cluster_job.py BACKEND`."""

import os
import sys

import torch
from torch import distributed

import emacli

CALLS = {
    "raw.safetensors": ("run", {"sigma_rel": 0.1}),
    "post-hoc-{}.pt": ("run", {"stored_decay": "auto", "half_life": [5, 200]}),
    "truncated": (["a", "b"], {"lora_rank": 3}),
    "exact": (["a", "b"], {"coefficients": [0.3, 0.7]}),
}


def average(output, folder, **more):
    inputs, options = CALLS[output]
    return emacli.average(inputs, f"{folder}/{output}", **options, **more)


def main(backend):
    raw, post_hoc, truncated, exact = CALLS
    average(raw, "shared", distributed=True)
    average(truncated, "shared", distributed=True)
    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    distributed.init_process_group(backend, rank=rank, world_size=2)
    with torch.inference_mode():
        average(post_hoc, "shared", distributed=True)
    try:
        average(raw, "refused", distributed=True, no_debias=rank == 1)
    except emacli.EmacliError as error:
        assert "different plans" in str(error), error
    if backend == "gloo":
        distributed.all_reduce(total := torch.tensor(rank + 1))
        assert total == 3
    distributed.destroy_process_group()
    assert len(average(exact, "shared", distributed=True).outputs) == 1


if __name__ == "__main__":
    main(sys.argv[1])
