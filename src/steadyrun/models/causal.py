"""What training, scoring and generation need from a causal language model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from steadyrun.models import frozen
from steadyrun.models.kernels.loss import IGNORED, cross_entropy, token_losses
from steadyrun.models.packing import Packing


class LanguageModel(nn.Module):
    """A subclass sets the sizes and gives `head`, `forward` and `new_cache`.

    One whose logits are more than a product with `head` says so, and overrides `logits`.
    """

    positions: int
    vocab_size: int
    recompute: bool = False  # trade time for memory: run each block again in the backward pass
    has_plain_head: bool = True
    is_compiled: bool = False  # generate with compiled code, on the CPU
    head_product: Callable[[Tensor], Tensor] | None = None  # a quicker way, for fixed weights

    @property
    def head(self) -> Tensor:
        """The output matrix, [vocab, width]."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, cache: Any = None) -> Tensor:
        """The final hidden states, [batch, length, width]. The tokens are appended to `cache`."""
        raise NotImplementedError

    def new_cache(self, batch: int, length: int) -> Any:
        """Room for the keys and values of `length` tokens. It belongs to the caller."""
        raise NotImplementedError

    @property
    def packing_limit(self) -> int:
        """The longest sequence for which `packed` serves; 0 if the model cannot take it."""
        return 0

    def packed(self, tokens: Tensor, packing: Packing, wanted: Tensor) -> Tensor:
        """The final hidden states at the `wanted` places of a row of several sequences."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        if self.head_product:
            return self.head_product(hidden)
        if not torch.is_autocast_enabled(device := hidden.device.type):
            return frozen.linear(hidden, self.head)
        with torch.autocast(device, enabled=False):  # 16 bits cannot tell close logits apart
            return frozen.linear(hidden.float(), self.head)

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The mean cross-entropy over the targets that are not -100. They are already shifted."""
        return self.mean_loss(self(tokens), targets)

    def mean_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        if self.has_plain_head:
            return cross_entropy(hidden, self.head, targets)
        total = self.token_losses(hidden.flatten(0, -2), targets.flatten()).sum()
        return total / (targets != IGNORED).sum().clamp(min=1)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of each row of `hidden`."""
        if self.has_plain_head:
            return token_losses(hidden, self.head, targets)
        return F.cross_entropy(self.logits(hidden).float(), targets, reduction="none")
