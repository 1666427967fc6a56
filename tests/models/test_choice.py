import pytest
import torch
from torch.testing import assert_close

from steadyrun.errors import Error
from steadyrun.models.generation.choice import choose, penalise
from steadyrun.models.generation.sampling import Sampling

CHANCES = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3])


def shares(draws=1000, **settings):
    """How often each token is chosen by draws spread evenly over [0, 1)."""
    logits, seen = CHANCES.log().expand(draws, -1), torch.ones(draws, 1, dtype=torch.long)
    sampling = Sampling(**{"temperature": 1} | settings)
    chosen = choose(logits, seen, torch.arange(draws, dtype=torch.float64) / draws, sampling)
    return chosen.bincount(minlength=5) / draws


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 0, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 0, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 0, 2, 3]),
        ({"top_p": 1e-60}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 0, 3]),
        ({"repetition_penalty": 2}, [1, 1.6, 0, 2, 3]),
    ],
)
def test_tokens_are_drawn_as_often_as_the_settings_say(settings, weights):
    found, wanted = shares(**settings), torch.tensor(weights) / sum(weights)
    assert_close(found, wanted, atol=0.002, rtol=0)
    assert torch.equal(found == 0, wanted == 0)


def test_the_penalty_divides_positive_logits_and_multiplies_negative_ones_once():
    logits = torch.tensor([[4.0, -4.0, 4.0, -4.0]])
    assert penalise(logits, torch.tensor([[0, 1, 1]]), 2).tolist() == [[2, -8, 4, -4]]
    assert logits.tolist() == [[4, -4, 4, -4]]


def test_top_p_alone_lifts_the_default_top_k():
    assert (Sampling().candidates, Sampling(top_p=0.9).candidates) == (40, 0)


def test_broken_logits_are_an_error_not_text():
    with pytest.raises(Error, match="not finite"):
        choose(torch.tensor([[0.0, torch.nan]]), torch.tensor([[0]]), torch.zeros(1), Sampling())
