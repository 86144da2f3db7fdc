"""A model that trains in evaluation mode."""

from collections.abc import Sequence

from torch import Tensor, nn

from surestep._torch.modules import all_modules, own_parameters
from surestep.loss.labels import pretrained_model
from surestep.plugins.checks.base import Check
from surestep.runtime.text import place_of
from surestep.runtime.wrappers import unwrapped

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def _drops(module: nn.Module) -> bool:
    """Whether a module applies dropout.

    RNNs, attention and many Hugging Face models keep a rate, and call dropout as a function.
    """
    rates = [module.p] if isinstance(module, _DROPOUTS) else [v for key, v in vars(module).items() if "dropout" in key]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


class EvalMode(Check):
    """Looks for a model with dropout that trains wholly in evaluation mode.

    A single submodule in that mode is taken to be so on purpose, and so is a model under a closure optimizer.
    """

    name = "eval_mode"

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        roots = [] if self.training.by_closure else list(map(unwrapped, self.training.modules))
        # A user's wrapper starts in training mode, so the Hugging Face model inside it is checked too.
        pretrained = [found for found in map(pretrained_model, roots) if found is not None]
        for root in roots + pretrained:
            if root.training:
                continue
            modules = all_modules([root])
            dropout = next(filter(_drops, modules), None)
            is_trained = not set(map(id, live)).isdisjoint(map(id, own_parameters(modules)))
            if dropout is not None and is_trained and not any(module.training for module in modules):
                self.report(
                    "The whole model is in eval() mode, as from_pretrained returns it, so it trains without its "
                    f"dropout ('{self.training.names.modules()[dropout]}'). Call model.train() before the step at "
                    f"{place_of()}."
                )
