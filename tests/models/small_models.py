"""Small GPT-2s, and a model that says what it is told to."""

import torch
from torch import nn

from steadyrun.models.causal import LanguageModel
from steadyrun.models.gpt2 import GPT2, Architecture


def small_gpt2(**changes):
    """Its weights are large, so that every part of it shows in the logits."""
    sizes = {"vocab_size": 50, "positions": 16, "layers": 2, "heads": 2, "width": 16}
    torch.manual_seed(0)
    model = GPT2(Architecture(**sizes | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * model.architecture.width**-0.5
    return model


def batch_of(model, rows, length):
    """Tokens and their targets."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(model.vocab_size, (rows, length + 1), generator=generator)
    return tokens[:, :-1].clone(), tokens[:, 1:].clone()


def gradients(model, loss):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))


class Reciter(LanguageModel):
    """Says `script` over and over, from its start whenever it gets a new cache."""

    positions = 256

    def __init__(self, script, vocab_size):
        super().__init__()
        self.script, self.vocab_size = script, vocab_size
        self.matrix = nn.Parameter(100 * torch.eye(vocab_size))
        self.prompts = []

    @property
    def head(self):
        return self.matrix

    def new_cache(self, batch, length):
        return []

    def forward(self, tokens, cache=None):
        if not cache:
            self.prompts.append(tokens[0].tolist())
        token = self.script[len(cache) % len(self.script)]
        cache.append(token)
        return torch.eye(self.vocab_size)[token].expand(*tokens.shape, -1)
