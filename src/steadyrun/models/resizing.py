"""Give a pretrained model other positions, fewer layers or another dropout."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from steadyrun.base.console import say
from steadyrun.errors import BadInput
from steadyrun.models import hollow
from steadyrun.models.gpt2 import GPT2
from steadyrun.models.wrapper import Wrapper
from steadyrun.runtime import deferred

Model = GPT2 | Wrapper


@dataclass(frozen=True)
class Shape:
    """What flags can say about a model. None leaves it open."""

    layers: int | None = None
    heads: int | None = None
    width: int | None = None
    positions: int | None = None
    dropout: float | None = None

    @classmethod
    def of(cls, model: Model) -> Self:
        if isinstance(model, GPT2):
            return cls(*(getattr(model.architecture, f.name) for f in dataclasses.fields(cls)))
        keys = ("num_hidden_layers", "num_attention_heads", "hidden_size")
        layers, heads, width = (getattr(model.config, key, None) for key in keys)
        return cls(layers, heads, width, model.positions)

    def over(self, other: Self) -> Self:
        """This shape, with what it leaves open taken from `other`."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        return dataclasses.replace(other, **given)


def resize(model: Model, wanted: Shape) -> Model:
    """`model` in the wanted shape, saying what was cut or added. The two share their weights."""
    old = Shape.of(model)
    new = wanted.over(old)
    if new == old:
        return model
    _check(old, new)
    layers, positions = new.layers or 0, new.positions or 0
    resized: Model
    if isinstance(model, GPT2):
        with torch.device("meta"):
            resized = GPT2(dataclasses.replace(model.architecture, **vars(new)))
    else:
        with hollow.building():
            resized = model.blank(layers=layers, positions=positions, dropout=new.dropout)
    weights = model.state_dict(keep_vars=True)
    state = {name: _fit(weights[name], blank) for name, blank in resized.state_dict().items()}
    resized.load_state_dict(state, assign=True)  # it takes a parameter as it is, deferred or not
    if isinstance(resized, Wrapper):
        resized.net.tie_weights()

    if layers != old.layers:
        say(f"Kept the first {layers} of the model's {old.layers} layers; the rest are cut.")
    if positions < model.positions:
        say(f"Kept the first {positions:,} of its {model.positions:,} positions; the rest are cut.")
    elif positions > model.positions:
        say(
            f"Added {positions - model.positions:,} positions to the model's {model.positions:,}. "
            "They need training, with a --context that reaches them."
        )
    return resized


def _check(old: Shape, new: Shape) -> None:
    for size in ("heads", "width"):
        if getattr(new, size) != getattr(old, size):
            raise BadInput(
                f"This pretrained model's {size} is {getattr(old, size)}, which cannot change. "
                f"Leave out --{size}, or use --model scratch."
            )
    if (new.layers or 0) > (old.layers or 0):
        raise BadInput(
            f"This pretrained model has {old.layers} layers. They can be cut but not added: "
            "lower --layers, or use --model scratch."
        )


def _fit(weight: Tensor, blank: Tensor) -> Tensor:
    """Cut a table of positions, or repeat it: copies keep the order of neighbours, unlike noise."""
    if weight.shape == blank.shape:
        return weight
    if weight.shape[1:] != blank.shape[1:]:
        raise BadInput("This model cannot be resized. Leave out --positions and --layers.")
    return deferred.values(weight)[torch.arange(len(blank)) % len(weight)]
