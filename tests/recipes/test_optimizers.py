import pytest
import torch

from steadyrun.recipes import optimizers
from tests import toy


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_an_optimizer_without_the_compiler_is_that_of_torch(name):
    def trained(kind):
        model, steps = toy.model().eval(), []
        optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.1, fused=True)
        optimizer.register_step_post_hook(lambda *_: steps.append(type(optimizer).__name__))
        for _ in range(3):
            sum(parameter.sin().sum() for parameter in model.parameters()).backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
        assert steps == [name] * 3
        return model.state_dict(), optimizer.state_dict()["state"]

    ours, theirs = (trained(getattr(home, name)) for home in (optimizers, torch.optim))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
