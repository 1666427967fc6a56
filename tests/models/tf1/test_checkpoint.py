import io
import shutil
import tarfile

import h5py
import pytest
import torch

from steadyrun.errors import BadInput
from steadyrun.models.pretrained import open_model
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm.export import export
from steadyrun.recipes.lm.loading import load, load_tokenizer
from tests.models.saved_models import (
    TOKENIZER,
    assert_same_logits,
    tiny_gpt2,
    trainable,
    write_files,
)
from tests.models.tf1.writer import (
    raw,
    variables,
    write_bundle,
    write_companions,
    write_hdf5,
)

MODEL = tiny_gpt2()
VARIABLES = variables(MODEL)
ZEROS = {name: torch.zeros_like(tensor) for name, tensor in VARIABLES.items()}
DATA = "model-100.data-00000-of-00001"


def model_at(path):
    return load(Target(str(path))).model


@pytest.fixture
def run(tmp_path):
    """A fine-tune with Adam's slots, an older checkpoint and a path from another machine."""
    folder = write_companions(tmp_path / "project" / "checkpoint" / "run1")
    slots = {f"{name}/{slot}": ZEROS[name] for name in ZEROS for slot in ("Adam", "Adam_1")}
    others = {"beta1_power": torch.tensor(0.9), "global_step": torch.tensor(100)}
    write_bundle(folder, "model-99", ZEROS)
    write_bundle(folder, "model-100", VARIABLES | slots | others)
    pointer = b'model_checkpoint_path: "/content/drive/My Drive/run1/model-100"\n'
    return write_files(folder, {"checkpoint": pointer, "model-100.meta": b"graph"})


@pytest.mark.parametrize(
    "place", [".", "..", "../..", "model-100", "model-100.index", "model-100.meta", DATA]
)
def test_a_fine_tune_opens_by_any_of_its_names(run, place):
    assert_same_logits(model_at(run / place), MODEL)
    assert load_tokenizer(str(run / place)).fingerprint == TOKENIZER.fingerprint


def test_a_prefix_opens_by_a_relative_path_that_looks_like_a_hub_name(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    assert_same_logits(model_at("run1/model-100"), MODEL)


def test_the_last_save_wins_over_a_higher_step(run):
    write_bundle(run, "model-5000", ZEROS)
    assert_same_logits(model_at(run), MODEL)


def test_the_highest_step_wins_if_the_noted_one_is_gone(run):
    write_files(run, {"checkpoint": b'model_checkpoint_path: "C:\\\\gpt\\\\model-7"'})
    assert_same_logits(model_at(run), MODEL)


def test_a_save_without_its_data_is_passed_over_with_a_warning(run, capsys):
    (run / DATA).unlink()
    assert not model_at(run).wte.weight.any()
    assert "lacks the data file of model-100; using model-99" in capsys.readouterr().err


def test_several_runs_are_listed_and_none_is_guessed(run):
    shutil.copytree(run, run.with_name("run2"))
    with pytest.raises(BadInput, match=r"several folders.*run1.*run2"):
        model_at(run.parent)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(run, dtype):
    write_bundle(run, "model-100", {name: value.to(dtype) for name, value in VARIABLES.items()})
    assert torch.equal(model_at(run).wte.weight, MODEL.wte.weight.to(dtype).float())


@pytest.mark.parametrize("file", [DATA, "model-100.index"])
def test_a_flipped_bit_fails_a_checksum(run, file):
    content = bytearray((run / file).read_bytes())
    content[20] ^= 1
    (run / file).write_bytes(content)
    with pytest.raises(BadInput, match="fails its checksum"):
        model_at(run)


@pytest.mark.slow
def test_without_hparams_the_heads_are_known_only_for_openais_widths(run, tmp_path):
    (run / "hparams.json").unlink()
    with pytest.raises(BadInput, match="n_head"):
        model_at(run)
    wide = write_bundle(tmp_path / "wide", "model-1", variables(tiny_gpt2(width=768, layers=1)))
    assert trainable(wide, tokenizer=TOKENIZER).model.architecture.heads == 12


@pytest.mark.parametrize("hparams", [b"[]", b"{", b'{"n_head": 3}', b'{"n_head": 2, "n_embd": 8}'])
def test_hparams_of_another_model_are_refused(run, hparams):
    with pytest.raises(BadInput, match="does not describe"):
        model_at(write_files(run, {"hparams.json": hparams}))


@pytest.mark.slow
def test_without_a_tokenizer_gpt2s_is_used_if_it_fits(run, tmp_path):
    (run / "tokenizer.json").unlink()
    with pytest.raises(BadInput, match="no tokenizer that fits"):
        model_at(run)
    write_bundle(run, "model-100", variables(tiny_gpt2(vocab_size=50257)))
    assert load(Target(str(run))).tokenizer.encode("Hello world") == [15496, 995]


@pytest.mark.parametrize(("name", "mode"), [("run1.tar", "w"), ("RUN1.TAR.GZ", "w:gz")])
def test_an_archive_is_read_in_place(run, tmp_path, name, mode):
    with tarfile.open(tmp_path / name, mode) as tar:
        tar.add(run, "checkpoint/run1")
        for stray in ("../escaped", "checkpoint/run1/._model-999.index"):
            tar.addfile(tarfile.TarInfo(stray), io.BytesIO())
    before = sorted(tmp_path.parent.rglob("escaped")), sorted(tmp_path.rglob("*"))
    assert_same_logits(model_at(tmp_path / name), MODEL)
    assert (sorted(tmp_path.parent.rglob("escaped")), sorted(tmp_path.rglob("*"))) == before


def test_links_in_an_archive_are_not_followed(run, tmp_path):
    link = tarfile.TarInfo(DATA)
    link.type, link.linkname = tarfile.SYMTYPE, str(run / DATA)
    with tarfile.open(tmp_path / "run1.tar", "w") as tar:
        tar.add(run / "model-100.index", "model-100.index")
        tar.addfile(link)
    with pytest.raises(BadInput, match=f"{DATA} is missing"):
        model_at(tmp_path / "run1.tar")


def test_hdf5_opens_as_a_file_as_the_newest_of_a_folder_and_in_an_archive(run, tmp_path):
    write_bundle(run, "model-100", ZEROS)
    file = write_hdf5(run / "model-200.hdf5", VARIABLES | {"model/wte/Adam": ZEROS["model/wte"]})
    with tarfile.open(tmp_path / "run1.tar", "w") as tar:
        tar.add(run, "run1")
    for path in (file, run, tmp_path / "run1.tar"):
        assert_same_logits(model_at(path), MODEL)


@pytest.mark.parametrize("trick", ["link", "storage", "virtual", "enormous"])
def test_hdf5_data_that_is_not_in_the_file_is_refused(run, trick):
    other = write_hdf5(run / "other.h5", VARIABLES)
    name, shape = "model/wte:0", tuple(MODEL.wte.weight.shape)
    with h5py.File(write_hdf5(run / "model-200.hdf5", VARIABLES), "a") as file:
        del file[name]
        if trick == "link":
            file[name] = h5py.ExternalLink(str(other), name)
        elif trick == "storage":
            file.create_dataset(name, shape, "f4", external=str(run / DATA))
        elif trick == "virtual":
            layout = h5py.VirtualLayout(shape, "f4")
            layout[:] = h5py.VirtualSource(str(other), name, shape)
            file.create_virtual_dataset(name, layout)
        else:
            file.create_dataset(name, (10**6, 10**6), "f4", chunks=(4, 4))[0, 0] = 1
    with pytest.raises(BadInput, match="model/wte"):
        model_at(run)


def test_a_checkpoint_that_tensorflow_wrote_exports_though_its_tokenizer_does_not_fit(
    shared, tmp_path, capsys
):
    toy = shared / "tf1" / "toy"
    with pytest.raises(BadInput, match="no tokenizer that fits its weights, which know 356"):
        model_at(toy)
    export(Target(str(toy)), tmp_path / "out")
    assert "the export has none" in capsys.readouterr().err
    stored = variables(open_model(str(tmp_path / "out"), trust_remote_code=False).model)
    data = b"".join(raw(stored[name]) for name in sorted(stored))
    assert data == (toy / "model.ckpt.data-00000-of-00001").read_bytes()


def test_a_real_fine_tune_without_weights_names_the_missing_file(shared):
    with pytest.raises(BadInput, match=r"model-4614\.data-00000-of-00001 is missing"):
        model_at(shared / "tf1" / "finetuned-124M")


@pytest.mark.slow
def test_openais_own_checkpoint_gives_the_logits_of_the_hubs_gpt2(shared, tmp_path):
    reference = load(Target("openai-community/gpt2"))
    files = {path.name: path.read_bytes() for path in (shared / "tf1" / "openai-124M").iterdir()}
    data = write_files(tmp_path, files) / "model.ckpt.data-00000-of-00001"
    try:
        with data.open("wb") as file:
            file.writelines(raw(value) for _, value in sorted(variables(reference.model).items()))
        loaded = load(Target(str(tmp_path)))
    finally:
        data.unlink()
    assert loaded.tokenizer.fingerprint == reference.tokenizer.fingerprint
    tokens = torch.tensor([loaded.tokenizer.encode("It is a truth universally acknowledged")])
    assert_same_logits(loaded.model, reference.model, tokens)
