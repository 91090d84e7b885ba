"""Data-parallel training. Each process generates the whole batch, and trains on its slice of the rows."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel


class DDPGroup:
    """The default process group. Only rank 0 validates, logs and writes checkpoints."""

    def __init__(self, objective: nn.Module) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        # Blocks are compiled separately, so gradient all-reduce already overlaps with the backward pass.
        torch._dynamo.config.optimize_ddp = False
        # Later torch versions deprecate `broadcast_buffers` for a parameter that 2.11 lacks.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            # A task may leave part of a backbone unused, such as its masked-LM head.
            self._ddp = DistributedDataParallel(
                objective, broadcast_buffers=False, find_unused_parameters=True
            )

    @classmethod
    def from_default_group(cls, objective: nn.Module) -> "DDPGroup | None":
        """Return a group for `objective`, or None if no process group is initialized."""
        return cls(objective) if distributed.is_available() and distributed.is_initialized() else None

    def count_rows_per_rank(self, batch_size: int) -> int:
        """Return the number of rows for each process, rounded up."""
        return -(-batch_size // self.size)

    def backward(self, micro_batches: Sequence[dict[str, Tensor]], scaler: torch.GradScaler) -> Tensor:
        """Accumulate the whole batch's gradient in every process, and return the batch's scalar loss."""
        losses = []
        for micro_batch in micro_batches:
            with nullcontext() if micro_batch is micro_batches[-1] else self._ddp.no_sync():
                loss = self._ddp(micro_batch)
                # DDP averages gradients, but the per-rank losses are weighted to be summed.
                scaler.scale(loss * self.size).backward()
            losses.append(loss.detach())
        total_loss = torch.stack(losses).sum()
        distributed.all_reduce(total_loss)
        return total_loss

    def all_reduce_max(self, value: int) -> int:
        """Return the maximum of `value` over all ranks. This is a barrier for the hosts, but not the GPUs."""
        maximum = torch.tensor(value)
        distributed.all_reduce(maximum, distributed.ReduceOp.MAX)
        return int(maximum)

    def close(self) -> None:
        """Leave the group after rank 0 has saved, because torchrun stops all processes when one exits."""
        self.all_reduce_max(0)
        # If DDP held the last reference to the group, it would hold the GIL while joining a thread that needs
        # it.
        del self._ddp
        distributed.destroy_process_group()
