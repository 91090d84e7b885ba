"""Measuring matmul throughput on the training hardware.

This runs as a subprocess, so that the caller neither imports torch nor holds GPU memory afterwards.
"""

import json
import sys
import time

import torch

from bertc.model.hardware import Hardware
from bertc.settings import Run

MIN_MEASUREMENT_SECONDS = 0.3


def measure_matmul_speed(run: Run) -> dict[str, object]:
    """Return the hardware's `name` and `kind`, and its best matmul `rate` in operations per second."""
    hardware = Hardware.choose(run, training=True)
    size = 4096 if hardware.is_gpu else 768
    matrix = torch.randn(size, size, device=hardware.device).to(hardware.dtype)
    durations: list[float] = []
    while len(durations) < 3 or sum(durations[1:]) < MIN_MEASUREMENT_SECONDS:
        start = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()
        durations.append(time.perf_counter() - start)
    kind = "gpu" if hardware.is_gpu else "fp32" if hardware.dtype == torch.float32 else "bf16"
    return {"name": hardware.describe(), "kind": kind, "rate": 2 * size**3 / min(durations)}


if __name__ == "__main__":
    requested_run = Run.model_validate_json(sys.argv[1])
    torch.set_num_threads(requested_run.threads or 1)
    print(json.dumps(measure_matmul_speed(requested_run)))
