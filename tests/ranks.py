"""`ranks.py FOLDER RANK SIZE`: one of several real FSDP2 ranks, which trains each case of FOLDER/cases.pickle."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from rollgrove.learner.shards import Shards, local
from rollgrove.learner.trainer import Trainer
from rollgrove.model import linear

folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size)
results = {}
for name, (blueprint, weights, steps) in pickle.loads((folder / "cases.pickle").read_bytes()).items():
    linear.MIN_WEIGHTS = 1 if "onednn" in name else 2**16
    trainer = Trainer(blueprint, Shards(torch.device("cpu"), rank, size))
    trainer.fill(weights)
    trainer.rest()
    every = dict.fromkeys(weights, torch.float32)
    results[name] = []
    for shares in steps:
        report = trainer.train(shares[rank], 1e-2)
        moments = trainer.read({f"exp_avg/{key}": torch.float32 for key in weights})
        held = sum(local(weight).numel() for weight in trainer._policy.model.parameters())
        sums = trainer.checksums(every)
        results[name].append((report, moments, trainer.score([4, 5, 6, 7]), trainer.weights(every), sums, held))
(folder / f"results-{rank}.pickle").write_bytes(pickle.dumps(results))
dist.destroy_process_group()
