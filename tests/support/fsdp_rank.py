"""A real FSDP2 rank without Ray: `python -m support.fsdp_rank FOLDER RANK SIZE DEVICE`.

Each line on standard input makes the rank run the call that is pickled in FOLDER.
"""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from rollgrove.learner.fsdp import Sharding
from rollgrove.learner.worker import LearnerWorker
from rollgrove.model.cpu import linear

folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size)
for _ in sys.stdin:
    method, arguments = pickle.loads((folder / f"call-{rank}").read_bytes())
    if method is LearnerWorker:
        linear.MIN_WEIGHTS = arguments[1]
        trainer, result = LearnerWorker(arguments[0], Sharding(torch.device(sys.argv[4]), rank, size)), None
    else:
        result = method(trainer, *arguments)
    (folder / f"result-{rank}").write_bytes(pickle.dumps(result))
    print("done", flush=True)
