"""An LSTM on standardised word embeddings, as a classifier and as a language model.

Both take texts padded on the right. They run dense, because packed sequences miss the fused CPU
kernel; padding cannot reach a state that is used, since it comes last in both directions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Standardising undoes this scale. A small one lets a rare word's few updates outweigh its noise.
_INITIAL_SCALE = 0.03
_CLUSTERS = (500, 4000, 20_000)  # of the adaptive softmax; words are in order of frequency


@dataclass(frozen=True)
class Shape:
    width: int = 128
    hidden: int = 64
    two_way: bool = True


class StandardisedEmbedding(nn.Module):
    """Embeddings with mean 0 and variance 1 over running text.

    Without this a model could make any perturbation harmless by growing its embeddings.
    """

    frequency: Tensor

    def __init__(self, counts: Sequence[int], width: int, dropout: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(_INITIAL_SCALE * torch.randn(len(counts), width))
        nn.init.zeros_(self.weight[0])  # the unknown word may never be trained
        self.register_buffer("frequency", torch.tensor(counts) / sum(counts), persistent=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            table = self.weight.float()
            mean = self.frequency @ table
            variance = (self.frequency @ table.square() - mean.square()).clamp_min(1e-8)
            embedded: Tensor = self.dropout((F.embedding(tokens, table) - mean) * variance.rsqrt())
        return embedded.to(self.weight.dtype)


class _Reader(nn.Module):
    """The parameters that pretraining hands on to the classifier."""

    def __init__(self, shape: Shape, counts: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.embedding = StandardisedEmbedding(counts, shape.width, dropout)
        self.lstm = nn.LSTM(shape.width, shape.hidden, batch_first=True)
        self.lstm_back = (
            nn.LSTM(shape.width, shape.hidden, batch_first=True) if shape.two_way else None
        )

    def states(self, embedded: Tensor, mask: Tensor) -> list[Tensor]:
        """The states of each direction, in the order in which it reads."""
        states = [self.lstm(embedded)[0]]
        if self.lstm_back is not None:
            states.append(self.lstm_back(_reversed(embedded, mask))[0])
        return states


class LstmClassifier(_Reader):
    """Called as a Hugging Face encoder is, so that one loss serves both."""

    def __init__(self, shape: Shape, counts: Sequence[int], dropout: float, classes: int) -> None:
        super().__init__(shape, counts, dropout)
        self.head = nn.Linear(shape.hidden * (1 + shape.two_way), classes)

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def forward(self, inputs_embeds: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        mask = attention_mask.bool()
        states = torch.cat(self.states(inputs_embeds, mask), dim=-1)
        strongest = states.masked_fill(~mask[..., None], -torch.inf).max(dim=1).values
        return {"logits": self.head(strongest)}


class LstmLanguageModel(_Reader):
    """Each direction predicts the word that it will read next."""

    def __init__(self, shape: Shape, counts: Sequence[int], dropout: float) -> None:
        super().__init__(shape, counts, dropout)
        cutoffs = [cutoff for cutoff in _CLUSTERS if cutoff < len(counts)] or [len(counts) - 1]
        self.next_word = nn.AdaptiveLogSoftmaxWithLoss(
            shape.hidden, len(counts), cutoffs, div_value=2.0
        )

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """The mean loss per predicted word."""
        followed = mask[:, 1:]
        states = [state[:, :-1][followed] for state in self.states(self.embedding(tokens), mask)]
        orders = (tokens, _reversed(tokens, mask))[: len(states)]
        words = torch.cat([order[:, 1:][followed] for order in orders])
        with torch.autocast(tokens.device.type, enabled=False):  # it cannot mix precisions
            loss: Tensor = self.next_word(torch.cat(states).float(), words).loss
        return loss


def _reversed(rows: Tensor, mask: Tensor) -> Tensor:
    """Each text back to front, with its padding still last."""
    texts, length = mask.shape
    places = (mask.sum(dim=1, keepdim=True) - 1 - torch.arange(length, device=mask.device)) % length
    return rows[torch.arange(texts, device=mask.device)[:, None], places]
