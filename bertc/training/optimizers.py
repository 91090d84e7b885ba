"""The optimizers, and the learning rate and batch size schedules.

Muon is implemented here because torch's version processes one matrix at a time, and always in bf16.
"""

import itertools
import math
from collections import defaultdict
from typing import Any

import optimi
import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from bertc.errors import UserError
from bertc.model.base import BaseEncoder
from bertc.model.encoder import Encoder
from bertc.model.hardware import Hardware
from bertc.settings import Settings, Training
from bertc.settings.training import LARGE_WIDTH

MUON_MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 5
ADAM_UPDATE_RMS = 0.2


class Muon(Optimizer):
    """Nesterov momentum, orthogonalised and scaled to Adam's update RMS. A group's matrices share a shape."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            state["momentum"].lerp_(gradients, 1 - MUON_MOMENTUM)
            gradients.lerp_(state["momentum"], MUON_MOMENTUM)
            if self.dtype == torch.float16:
                # Unnormalised gradients would mostly underflow in fp16.
                gradients = _normalise_matrices(gradients)
            update = _orthogonalise_matrices(gradients.to(self.dtype))
            gradients.copy_(update).mul_(group["lr"] * ADAM_UPDATE_RMS * max(update.shape[1:]) ** 0.5)
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(matrices, gradients.unbind())


def _normalise_matrices(x: Tensor) -> Tensor:
    return x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)


def _orthogonalise_matrices(x: Tensor) -> Tensor:
    x = _normalise_matrices(x)
    is_tall = x.shape[1] > x.shape[2]
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if is_tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if is_tall else torch.baddbmm(x, factor, x, beta=a)
    return x


class StableAdamW(optimi.StableAdamW):
    """torch-optimi's optimizer, with only tensors in its state: `mean`, `square` and `count` per weight.

    The base class stores the step count in the parameter groups, and has device-dependent scratch values.
    """

    def state_dict(self) -> dict[str, Any]:
        state, indices = {}, itertools.count()
        for group in self.param_groups:
            for weight, index in zip(group["params"], indices, strict=False):
                if weight_state := self.state.get(weight):
                    moments = {"mean": weight_state["exp_avg"], "square": weight_state["exp_avg_sq"]}
                    state[index] = moments | {"count": group["step"].float()}
        return {"state": state, "param_groups": []}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        weights = [(group, weight) for group in self.param_groups for weight in group["params"]]
        saved_states = [(*weights[index], state) for index, state in state_dict["state"].items()]
        # A step with zero gradient and zero learning rate allocates the state without changing weights.
        for _, weight, _ in saved_states:
            weight.grad = torch.zeros_like(weight)
        set_learning_rates([self], 0)
        self.step()
        self.zero_grad()
        for group, weight, state in saved_states:
            self.state[weight]["exp_avg"].copy_(state["mean"])
            self.state[weight]["exp_avg_sq"].copy_(state["square"])
            # bertc 0.2.0 stored `count` only for the first weight of each group.
            if "count" in state:
                group["step"].fill_(int(state["count"]))


def make_optimizers(
    parameters: dict[str, nn.Parameter],
    training_config: Training,
    hardware: Hardware,
    can_compile: bool = False,
) -> list[Optimizer]:
    """Return the configured optimizer, with AdamW for the parameters that Muon does not handle.

    Each parameter group has a `peak` learning rate.
    """
    assert (
        training_config.optimizer != "auto"
        and training_config.rate != "auto"
        and training_config.head_rate != "auto"
    )
    weights_by_group: dict[tuple[bool, tuple[int, ...], float, float], list[nn.Parameter]] = defaultdict(list)
    for name, weight in parameters.items():
        in_encoder, is_matrix = name.startswith("encoder."), weight.ndim == 2
        uses_muon = training_config.optimizer == "muon" and is_matrix and name.startswith("encoder.blocks.")
        peak_learning_rate = (
            training_config.rate if in_encoder else training_config.head_rate or training_config.rate
        )
        decay = training_config.weight_decay if in_encoder and is_matrix else 0.0
        weights_by_group[
            uses_muon, tuple(weight.shape) if uses_muon else (), peak_learning_rate, decay
        ].append(weight)
    groups: dict[bool, list[dict[str, Any]]] = defaultdict(list)
    for (uses_muon, _, peak_learning_rate, decay), weights in weights_by_group.items():
        # A CUDA graph must read the learning rate from a tensor.
        learning_rate = (
            peak_learning_rate
            if training_config.optimizer == "stable_adamw"
            else torch.tensor(peak_learning_rate, device=hardware.device)
        )
        groups[uses_muon].append(
            {"params": weights, "peak": peak_learning_rate, "lr": learning_rate, "weight_decay": decay}
        )
    if training_config.optimizer == "stable_adamw":
        # By default, torch-optimi uses Triton whenever it is installed, even for weights on the CPU.
        use_triton = hardware.is_gpu and can_compile
        return [
            StableAdamW(
                groups[False],
                training_config.rate,
                training_config.betas,
                eps=training_config.eps,
                triton=use_triton,
            )
        ]
    adam = AdamW(
        groups[False],
        betas=training_config.betas,
        eps=training_config.eps,
        fused=True,
        capturable=hardware.is_gpu,
    )
    return [adam, Muon(groups[True], hardware.dtype)] if groups[True] else [adam]


def set_learning_rates(optimizers: list[Optimizer], factor: float) -> None:
    """Set the learning rate of every parameter group to `factor` times its peak."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(group["peak"] * factor)
            else:
                group["lr"] = group["peak"] * factor


def compute_learning_rate_factor(training_config: Training, step: int, step_count: int) -> float:
    """Return the learning rate at `step`, as a fraction of the peak."""
    warmup_steps = round(training_config.warmup * step_count)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress, floor = (step - warmup_steps) / (step_count - warmup_steps), training_config.final_rate_share
    if training_config.schedule == "damped_cosine":
        top, bottom = 1 - progress, (1 - progress) / 2 + floor * progress
        return (top + bottom) / 2 + (top - bottom) / 2 * math.cos(math.pi * progress)
    if progress <= 1 - training_config.cooldown:
        return 1.0
    return floor + (1 - floor) * (1 - progress) / training_config.cooldown


def compute_batch_size(training_config: Training, full_batch_size: int, step: int, step_count: int) -> int:
    """Return the batch size at `step`, which rises linearly to `full_batch_size` during the ramp."""
    ramp_steps = round(training_config.batch_ramp * step_count)
    return math.ceil(full_batch_size * (step + 1) / ramp_steps) if step < ramp_steps else full_batch_size


def count_steps_for_tokens(training_config: Training, token_count: int, batch_size: int) -> int:
    """Return the number of steps that train on `token_count` tokens, allowing for the batch size ramp."""
    return max(
        1, round(token_count / (batch_size * training_config.length * (1 - training_config.batch_ramp / 2)))
    )


def resolve_auto_settings[TrainingConfig: Training](
    training_config: TrainingConfig, settings: Settings, encoder: BaseEncoder, section: str
) -> TrainingConfig:
    """Return `training_config` with every `auto` value resolved. Errors name it as `section`."""
    if training_config.length > encoder.max_length:
        raise UserError(
            f"{section}.length is {training_config.length}, but this backbone accepts at most "
            f"{encoder.max_length} tokens per sequence. Reduce {section}.length."
        )
    is_small = isinstance(encoder, Encoder) and encoder.width < LARGE_WIDTH
    if is_small or not settings.backbone.start_from:
        return training_config.resolve_auto_for_small_backbone()
    return training_config.resolve_auto_for_pretrained_backbone(encoder.width)
