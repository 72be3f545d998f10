"""Which features may act on which controls directly, past the LSTM.

An episode gives one noisy number, so a few thousand episodes can settle a few dozen weights. The
LSTM has too many to learn from them that a convnet wants other factors than a transformer.
"""

import torch
from torch import Tensor

from lrpilot.control.all_controls import ACTIONS, ALL_FEATURES
from lrpilot.control.controls import ROLES

_KIND_OF_NETWORK = ("kernel_share", "weight_tails")
REFLEXES = {
    **{role: (*_KIND_OF_NETWORK, f"{role}_step", f"{role}_slope") for role in ROLES},
    "momentum": (*_KIND_OF_NETWORK, "log_run_length", "adaptive_optimizer", "gradient_agreement"),
}


def allowed_reflexes() -> Tensor:
    """[features, actions]"""
    return torch.tensor([[f in REFLEXES.get(a, ()) for a in ACTIONS] for f in ALL_FEATURES])
