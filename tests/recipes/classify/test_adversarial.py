import pytest
import torch
import torch.nn.functional as F

from steadyrun.recipes.classify.adversarial import Objective, scaled
from steadyrun.recipes.classify.batches import NO_LABEL, classify, collate, embed
from steadyrun.recipes.classify.lstm import LstmClassifier, Shape

BATCH = collate([[([1, 2, 3, 4], 0)], [([4, 2], 1)], [([3, 1, 1], 1)]])


@pytest.fixture
def model():
    torch.manual_seed(0)
    return LstmClassifier(Shape(16, 8), [1, 4, 3, 2, 1], 0.0, classes=2)


def logits(model, embedded):
    return classify(model, embedded, BATCH.mask)


@pytest.mark.parametrize("size", [1.0, 1e-30])
def test_a_perturbation_has_its_norm_per_example_and_spares_the_padding(size):
    shift = scaled(torch.ones(3, 4, 5) * size, BATCH.mask, 2.5)
    torch.testing.assert_close(shift.flatten(1).norm(dim=1), torch.full((3,), 2.5))
    assert not shift[~BATCH.mask].any()


def test_no_direction_gives_no_perturbation():
    assert not scaled(torch.zeros(3, 4, 5), BATCH.mask, 2.5).any()


@pytest.mark.parametrize("group", [None, 2])
def test_at_has_the_gradients_of_its_definition(model, group):
    embedded = embed(model, BATCH)
    clean = F.cross_entropy(logits(model, embedded), BATCH.targets)
    (slope,) = torch.autograd.grad(clean, embedded, retain_graph=True)
    shift = 0.7 * slope / slope.norm(dim=(1, 2), keepdim=True)
    expected = clean + F.cross_entropy(logits(model, embedded + shift), BATCH.targets)

    found = Objective("at", 0.7, group)(model, BATCH)["loss"]
    parameters = list(model.parameters())
    assert all(parameter.grad is None for parameter in parameters)
    gradients = [torch.autograd.grad(loss, parameters) for loss in (found, expected)]
    torch.testing.assert_close(*gradients)


def test_vat_has_the_gradients_of_its_definition_and_reads_no_label(model):
    embedded = embed(model, BATCH)
    clean = logits(model, embedded).softmax(-1).detach()

    def divergence(shift):
        return (clean * (clean.log() - logits(model, embedded + shift).log_softmax(-1))).sum() / 3

    torch.manual_seed(1)
    probe = scaled(torch.randn_like(embedded), BATCH.mask, 0.1).requires_grad_()
    (direction,) = torch.autograd.grad(divergence(probe), probe)
    expected = divergence(scaled(direction, BATCH.mask, 3.0))

    torch.manual_seed(1)
    partly = BATCH._replace(targets=torch.tensor([1, NO_LABEL, NO_LABEL]))
    found = Objective("vat", 3.0)(model, partly)["vat"]
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-2)
    assert found > 5 * divergence(30 * probe)  # a random direction of the same norm


def test_the_gradient_hurts_more_than_noise_even_with_a_frozen_table(model):
    model.embedding.requires_grad_(False)
    at, random = (Objective(method, 1.0)(model, BATCH) for method in ("at", "random"))
    assert at["at"] - at["clean"] > 3 * abs(random["random"] - random["clean"]) > 0


def test_all_passes_share_their_dropout_and_all_terms_are_summed(model):
    model.head = torch.nn.Sequential(torch.nn.Dropout(0.5), model.head)
    terms = Objective("at+vat", 1e-4)(model, BATCH)
    assert terms["vat"] < 1e-6
    torch.testing.assert_close(terms["at"], terms["clean"], atol=1e-4, rtol=0)
    torch.testing.assert_close(terms["loss"], terms["clean"] + terms["at"] + terms["vat"])
