"""Fits y = 2a - 3b. Each rank's data shows only one input, so no rank could do it alone."""

import os
from pathlib import Path

import torch
from torch import distributed

distributed.init_process_group("gloo")
rank = distributed.get_rank()

model = torch.nn.Linear(2, 1, bias=False)
checkpoint = Path(os.environ["STOKER_CHECKPOINT_DIR"], "model.pt")
first_step = 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    first_step = saved["step"]
    print(f"resumed at step {first_step}")

shared_model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(first_step + 1, int(os.environ["STEPS"]) + 1):
    inputs = torch.zeros(64, 2)
    inputs[:, rank % 2] = torch.randn(64)
    targets = inputs @ torch.tensor([[2.0], [-3.0]])
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(shared_model(inputs), targets).backward()
    optimizer.step()
    if rank == 0 and step % 50 == 0:
        draft = checkpoint.with_suffix(".tmp")
        torch.save({"model": model.state_dict(), "step": step}, draft)
        draft.replace(checkpoint)

a, b = model.weight[0].tolist()
print(f"rank {rank} of {distributed.get_world_size()} learned {a:.2f} and {b:.2f}")
distributed.destroy_process_group()
