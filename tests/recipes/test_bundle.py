import pytest
import torch
from torch import nn

from steadyrun.errors import BadInput
from steadyrun.recipes.bundle import WEIGHTS, manifest, open_bundle, read_manifest
from steadyrun.recipes.job import Target


@pytest.fixture
def export(tmp_path):
    from safetensors.torch import save_file

    (folder := tmp_path / "export").mkdir()
    for name, content in {**manifest("ctr", size=2), "words.txt": b"a b"}.items():
        (folder / name).write_bytes(content)
    save_file({"weight": torch.eye(2)}, folder / WEIGHTS)
    return folder


def test_an_export_gives_its_assets_and_weights_and_can_be_exported(export, tmp_path):
    open_bundle(Target(str(export)), "ctr").export(nn.Linear(2, 2, bias=False), tmp_path / "copy")
    bundle = open_bundle(Target(str(tmp_path / "copy")), "ctr")
    bundle.load(model := nn.Linear(2, 2, bias=False))
    assert (read_manifest(bundle.assets), bundle.assets["words.txt"]) == ({"size": 2}, b"a b")
    assert model.weight.equal(torch.eye(2))
    assert not model.training


def test_an_export_of_another_recipe_or_a_choice_of_weights_is_refused(export):
    with pytest.raises(BadInput, match="neither a run of `train qa`"):
        open_bundle(Target(str(export)), "qa")
    with pytest.raises(BadInput, match="leave out --weights"):
        open_bundle(Target(str(export), step=3), "ctr")


def test_weights_cut_short_are_named_and_leave_no_export(export, tmp_path):
    (export / WEIGHTS).write_bytes((export / WEIGHTS).read_bytes()[:-1])
    with pytest.raises(BadInput, match=WEIGHTS):
        open_bundle(Target(str(export)), "ctr").export(nn.Linear(2, 2), tmp_path / "copy")
    assert [path.name for path in tmp_path.iterdir()] == ["export"]
