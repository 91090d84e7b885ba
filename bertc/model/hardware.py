"""Selecting the device and precision, and checking whether torch.compile is usable."""

import os
import platform
import subprocess
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from bertc.errors import UserError
from bertc.model.gpu import diagnose_gpu
from bertc.settings import Run


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, run: Run, training: bool = False) -> "Hardware":
        """Return the device and dtype for `run`. The device `auto` is the GPU if torch can use it.

        Only training uses fp16, because only training detects overflow. Training also calls
        `require_usable_gpu`.
        """
        device = _resolve_device(run.device)
        has_fast_bf16 = _has_fast_bf16(device)
        if device.type == "cuda":
            if run.precision == "bf16" and not has_fast_bf16:
                raise UserError(
                    f"The {torch.cuda.get_device_name(device)} has no bf16, which requires Ampere or later. "
                    "Set the precision to auto, fp16 or fp32."
                )
            # cuDNN attention builds a new plan for every shape, which takes far longer than the kernel.
            torch.backends.cuda.enable_cudnn_sdp(False)
        if training and (run.precision == "fp16" or (run.precision == "auto" and _has_only_fp16(device))):
            return cls(device, torch.float16)
        use_bf16 = has_fast_bf16 if run.precision == "auto" else run.precision == "bf16"
        return cls(device, torch.bfloat16 if use_bf16 else torch.float32)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def describe(self) -> str:
        """Return the device name and the precision, for logs and summaries."""
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[self.dtype]
        if self.is_gpu:
            return f"{torch.cuda.get_device_name(self.device)}, {precision}"
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads, {precision}"

    def can_compile(self) -> bool:
        """Return whether the requirements of torch.compile are installed. This runs the C++ compiler."""
        if self.is_gpu and (
            torch.cuda.get_device_capability(self.device) < (7, 0) or not find_spec("triton")
        ):
            return False
        compiler = os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++")
        # The generated CPU code is C++20, which g++ before 10 rejects. Debian and Ubuntu package Python's
        # headers separately.
        flags = [*([] if self.is_gpu else ["-std=c++20"]), "-I", sysconfig.get_path("include")]
        command = [compiler, *flags, "-E", "-x", "c++", "-"]
        try:
            return not subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode
        except OSError:
            return False


def _resolve_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and (not torch.cuda.is_available() or diagnose_gpu(name))):
        return torch.device("cpu")
    if diagnosis := diagnose_gpu(name):
        raise UserError(f"{diagnosis} Or set the device to cpu.")
    return torch.device(name) if ":" in name else torch.device("cuda", torch.cuda.current_device())


def _has_only_fp16(device: torch.device) -> bool:
    """Return whether `device` has tensor cores without bf16 support, as the T4 and V100 do."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 7


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # The CPU capability flags ignore an ISA limit set for oneDNN, which runs the matmuls.
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    is_limited = max_isa in ("SSE41", "AVX") or max_isa.startswith("AVX2")
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and not is_limited
