import pytest
from torch.testing import assert_close

from steadyrun.errors import BadInput
from steadyrun.models.kernels import matmul
from tests.models.small_models import batch_of, gradients, small_gpt2


@pytest.fixture
def use(monkeypatch):
    def choose(name):
        monkeypatch.setenv("STEADYRUN_KERNEL", name)
        matmul.training_kernel.cache_clear()
        return matmul.training_kernel()

    yield choose
    matmul.training_kernel.cache_clear()


@pytest.mark.skipif(not matmul.has_onednn(), reason="needs a torch with oneDNN")
def test_onednn_repeats_itself_and_agrees_with_the_plain_kernel(use, monkeypatch):
    model = small_gpt2(vocab_size=2500, width=128, positions=128, layers=1)
    calls, real = [], matmul._onednn_linear
    monkeypatch.setattr(matmul, "_onednn_linear", lambda *args: calls.append(1) or real(*args))

    def step(name):
        assert use(name) == name
        return gradients(model, model.loss(*batch_of(model, 3, 101)))

    plain = step("plain")
    assert not calls
    fast = step("onednn")
    assert calls
    assert_close(fast, plain)
    assert_close(fast, step("onednn"), atol=0, rtol=0)


def test_without_the_private_operator_the_plain_kernel_serves(use, monkeypatch):
    monkeypatch.setattr(matmul, "has_onednn", lambda: False)
    assert use("onednn") == "plain"


def test_an_unknown_kernel_is_refused(use):
    with pytest.raises(BadInput, match="Did you mean 'onednn'"):
        use("onedn")
