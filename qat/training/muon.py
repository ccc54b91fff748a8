"""The Muon optimizer (Jordan et al., 2024): Nesterov momentum with an orthogonalized update.

`torch.optim.Muon` computes in bfloat16, which most CPUs emulate slowly. This implementation uses float32.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5
# Updates are scaled to AdamW's typical root mean square, so both optimizers can use one learning rate and decay.
ADAMW_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                # The weights of an unused auxiliary head have no gradient.
                if weight.grad is not None:
                    weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():
                self._update_weights(weights, group["lr"], group["weight_decay"])

    def _update_weights(self, weights: list[Tensor], learning_rate: float, weight_decay: float) -> None:
        """Update `weights`, which all have the same shape, as one batch to reduce GPU kernel launches."""
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        for weight in weights:
            if "momentum" not in self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        updates = _orthogonalize_matrices(torch.stack(gradients).lerp_(torch.stack(momenta), MOMENTUM).flatten(2))
        update_scale = ADAMW_UPDATE_RMS * math.sqrt(max(updates.shape[1:]))
        torch._foreach_mul_(weights, 1 - learning_rate * weight_decay)
        updates = updates.reshape(-1, *weights[0].shape)
        torch._foreach_add_(weights, updates.unbind(), alpha=-learning_rate * update_scale)


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Approximately orthogonalize the [batch, rows, columns] `matrices` by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
