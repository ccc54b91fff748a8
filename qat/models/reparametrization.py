"""Copies networks whose weights are computed by `prune`, `weight_norm`, `spectral_norm` or `parametrize`."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

REPARAMETRIZATION_HOOKS = (prune.BasePruningMethod, SpectralNorm, WeightNorm)


def is_reparametrized(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    return parametrize.is_parametrized(module) or any(isinstance(hook, REPARAMETRIZATION_HOOKS) for hook in hooks)


@torch.no_grad()
def remove_reparametrization(module: nn.Module) -> None:
    """Replace each computed tensor of `module` by a parameter that holds its current value."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, REPARAMETRIZATION_HOOKS):
            hook.remove(module)
            del module._forward_pre_hooks[key]
    if parametrize.is_parametrized(module):
        # `parametrize.remove_parametrizations` is not used, because it edits the class that `parametrize` generated
        # for the module. A deep copy shares that class with the original module.
        assert isinstance(module.parametrizations, nn.ModuleDict)
        values = {name: getattr(module, name) for name in module.parametrizations}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, value in values.items():
            module.register_parameter(name, nn.Parameter(value.clone()))


def copy_network[Network: nn.Module](network: Network) -> Network:
    """Return a deep copy. `copy.deepcopy` alone rejects attributes with a gradient function, such as pruned weights."""
    attributes = [value for module in network.modules() for value in vars(module).values()]
    for container in list(attributes):
        if isinstance(container, list | tuple | dict):
            attributes.extend(container.values() if isinstance(container, dict) else container)
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(network, {id(value): value.detach().clone() for value in computed})


def copy_for_export(network: nn.Module) -> nn.Module:
    """Return a frozen copy on the CPU, in evaluation mode, with no reparametrization."""
    network = copy_network(network).cpu()
    network.eval()
    for module in list(network.modules()):
        remove_reparametrization(module)
    return network.requires_grad_(False)
