import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import steadyrun as sr
from tests import toy
from tests.support import assert_identical, saved_bytes


def test_parameters_alone_are_taken_and_only_at_the_first_start(tmp_path):
    source = toy.model(batch_norm=True)
    toy.run(tmp_path / "source", model=source, steps=5).fit()

    def start(folder, **options):
        model = toy.model(seed=1, batch_norm=True)
        toy.run(folder, model=model, init_from=tmp_path / "source", steps=6, **options).fit()

    start(tmp_path / "whole")
    first = sr.load_weights(tmp_path / "whole", step=0).tensors
    assert torch.equal(first["0.weight"], source[0].weight)
    assert not first["1.running_mean"].any()
    with pytest.raises(toy.Crash):
        start(tmp_path / "cut", save_every=2, crash_at=5)
    (tmp_path / "source").rename(tmp_path / "gone")
    start(tmp_path / "cut")
    assert_identical(tmp_path / "whole", tmp_path / "cut")
    assert saved_bytes(tmp_path / "cut")[0] == 6


def test_patterns_renaming_and_resizing_are_applied_and_listed(tmp_path, capsys):
    tensors = {"old.weight": torch.ones(10, 6), "old.bias": torch.ones(16), "4.bias": torch.ones(1)}
    save_file(tensors, tmp_path / "weights.safetensors")
    start = sr.WarmStart(tmp_path / "weights.safetensors", only="0", rename={"old.": "0."})
    model, fresh = toy.model(), toy.model()
    toy.run(tmp_path / "run", model=model, init_from=start, steps=0).fit()
    assert torch.equal(model[0].weight, torch.cat([torch.ones(10, 6), fresh[0].weight[10:]]))
    assert model[0].bias.eq(1).all()
    assert torch.equal(model[4].bias, fresh[4].bias)
    said = capsys.readouterr().err
    assert "loaded (1): 0.bias" in said
    assert "resized (1): 0.weight (10, 6) to (16, 6)" in said
    assert "left fresh (2): 4.weight, 4.bias" in said


def test_nothing_to_load_and_pickles_are_refused(tmp_path):
    save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    torch.save(nn.Linear(1, 1).state_dict(), tmp_path / "pickled.pt")
    for name, message in {
        "other.safetensors": "Nothing in",
        "pickled.pt": "never opened",
        "absent": "no run or safetensors file",
    }.items():
        with pytest.raises(sr.BadInput, match=message):
            toy.run(tmp_path / "run", init_from=tmp_path / name, steps=1).fit()
