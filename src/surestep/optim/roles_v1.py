"""The sorting behind Muon's first stored states, which list their parameters by position alone."""

from torch import Tensor, nn

from surestep.optim import roles
from surestep.runtime.wrappers import plain_name, unwrapped


def roles_in(model: nn.Module) -> roles.Roles:
    inner = unwrapped(model)
    names: dict[Tensor, str] = {param: plain_name(model, name) for name, param in model.named_parameters()}
    layers = roles.layers_in(inner)
    others = {param for module in filter(roles.is_no_layer, inner.modules()) for param in roles.own_parameters(module)}
    heads = list(filter(None, (roles.last_defined(head, layers) for head in roles.named_heads(inner, layers))))
    flat = {param for found in layers.values() for param in found if len(param) in (1, param.numel())}
    hidden = set().union(*layers.values()).difference(others, flat, *heads)
    stacks = {
        param
        for module in inner.modules()
        for param, name in roles.own_parameters(module).items()
        if param.dim() == 3 and "expert" in f"{type(module).__name__} {names[param]}".lower()
        if not (isinstance(module, roles.CONVOLUTIONS) or roles.NO_MATRIX.search(name))
    }
    names_its_head = bool(heads) or roles.has_no_head(inner)
    return roles.Roles(names, hidden, names_its_head, roles.last_defined(inner, layers), stacks)
