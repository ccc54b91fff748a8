"""Assigns a network's parameters to Muon, AdamW or SGD, and steps those optimizers together."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from firmware_gen.utils.terminal import print_status
from qat.layers import get_classifier
from qat.runs.recipe import Recipe
from qat.runs.weights import add_key_prefix
from qat.training.muon import Muon

SGD_MOMENTUM = 0.9
# With `scale_learning_rate`, a tensor with this root mean square gets the recipe's learning rate.
REFERENCE_RMS = 0.2
# Bounds on a tensor's learning rate factor. Without the lower bound, a tensor that starts at zero would never change.
MIN_RATE_SCALE, MAX_RATE_SCALE = 0.005, 2.0


class Optimizers:
    """The optimizers that together update every trainable parameter of one network."""

    def __init__(
        self, network: nn.Module, recipe: Recipe, weight_decay: float, scale_learning_rate: bool = False
    ) -> None:
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        weights = [parameter for parameter in parameters if parameter.ndim > 1]
        # Muon is meant for hidden weight matrices. Depthwise filters, vectors and the classifier use AdamW.
        matrices = [weight for weight in weights if min(weight.shape[:2]) > 1]
        classifier = get_classifier(network)
        classifier_ids = set(map(id, classifier.parameters() if classifier else matrices[-1:]))
        uses_muon = recipe.optimizer == "muon"
        muon_weights = [weight for weight in matrices if uses_muon and id(weight) not in classifier_ids]
        is_scaled = scale_learning_rate and recipe.optimizer == "adamw"
        scaled_weights = [weight for weight in weights if is_scaled and id(weight) not in classifier_ids]
        excluded_ids = set(map(id, muon_weights + scaled_weights))
        groups = [
            {"params": [weight for weight in weights if id(weight) not in excluded_ids], "weight_decay": weight_decay},
            {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
            *({"params": [weight], "weight_decay": weight_decay, "rate_scale": 1.0} for weight in scaled_weights),
        ]
        self.optimizer_by_name: dict[str, torch.optim.Optimizer] = (
            {"sgd": torch.optim.SGD(groups, momentum=SGD_MOMENTUM)}
            if recipe.optimizer == "sgd"
            else {"adamw": torch.optim.AdamW(groups, fused=True)}
        )
        if muon_weights:
            self.optimizer_by_name["muon"] = Muon(muon_weights, 0.0, weight_decay)

    def update_rate_scales(self) -> None:
        """Make each scaled tensor's learning rate proportional to its root mean square, as Adafactor does.

        A layer that is followed by BatchNorm has an arbitrary weight scale: about 0.03 in one pretrained MobileNetV3,
        and 0.9 in another. A learning rate that suits large weights would destroy what small weights have learned.
        """
        for optimizer in self.optimizer_by_name.values():
            for group in optimizer.param_groups:
                if "rate_scale" in group:
                    rms = float(group["params"][0].detach().square().mean().sqrt())
                    group["rate_scale"] = min(max(rms / REFERENCE_RMS, MIN_RATE_SCALE), MAX_RATE_SCALE)

    def step(self, learning_rate: float) -> None:
        """Step every optimizer at `learning_rate`, and clear the gradients."""
        for optimizer in self.optimizer_by_name.values():
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("rate_scale", 1.0)
            optimizer.step()
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state of all optimizers, with keys of the form `OPTIMIZER/PARAMETER_INDEX/FIELD`."""
        tensors: dict[str, Tensor] = {}
        for name, optimizer in self.optimizer_by_name.items():
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= add_key_prefix(f"{name}/{index}", state)
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Load a result of `state_dict`. A state that was saved for other parameter groups is ignored."""
        states: dict[str, dict[int, dict[str, Tensor]]] = {name: defaultdict(dict) for name in self.optimizer_by_name}
        expected_shapes = {
            name: dict(enumerate(parameter.shape for group in optimizer.param_groups for parameter in group["params"]))
            for name, optimizer in self.optimizer_by_name.items()
        }
        for key, tensor in tensors.items():
            name, index, field = key.split("/")
            if tensor.ndim and tensor.shape != expected_shapes.get(name, {}).get(int(index)):
                print_status("The parameter groups differ from the checkpoint's, so the optimizer state is reset.")
                return
            states.setdefault(name, defaultdict(dict))[int(index)][field] = tensor
        for name, optimizer in self.optimizer_by_name.items():
            optimizer.load_state_dict({**optimizer.state_dict(), "state": states[name]})
