"""A frozen base in 16 or 4 bits."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import steadyrun as sr
from steadyrun.base import files
from steadyrun.models import frozen, hollow
from steadyrun.models.generation.sampling import Engine
from steadyrun.models.kernels.loss import cross_entropy
from steadyrun.models.pretrained import open_deferred
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm import engine, loading
from steadyrun.runtime import deferred
from steadyrun.step.update import Updater
from steadyrun.store.snapshot import Snapshot
from tests import support, toy
from tests.models import saved_models as saved
from tests.models.saved_models import TOKENS, assert_same_logits, trainable

pytestmark = pytest.mark.slow
KINDS = ["gpt2", "llama", "gpt_neox", "gemma2", "phi", "opt", "mamba"]


@pytest.fixture
def base(tmp_path):
    saved.save_with_transformers(tmp_path / "base", "llama", torch.bfloat16)
    (tmp_path / "text.txt").write_text(saved.TEXT * 60)
    return tmp_path / "base"


def train(base, name, *flags, **options):
    fixed = ["--lora", 2, "--steps", 6, "--lr", 0.03, "--save-every", 2, "--batch-size", 4]
    words = ["train", "lm", base.parent / "text.txt", "--model", base, *fixed, "--log-every", 1]
    return support.cli(*words, "--sample-tokens", 2, "--run", base.parent / name, *flags, **options)


def adapted(folder, base_dtype, **given):
    torch.manual_seed(0)
    return saved.shake(trainable(folder, lora=2, base_dtype=base_dtype, **given).model)


def crash_at_5(updater, work, state, update=Updater.update):
    if work.step == 5:
        raise toy.Crash
    update(updater, work, state)


def held(model):
    return sum(p.nbytes for p in model.parameters() if not p.requires_grad)


@pytest.mark.parametrize("kind", KINDS)
def test_a_base_stays_in_its_files_type_and_gives_the_results_of_fp32(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(hollow, "_SMALLEST", 256 if kind != "mamba" else 1 << 16)
    dtype = torch.float16 if kind == "opt" else torch.bfloat16
    theirs = saved.save_with_transformers(tmp_path, kind, dtype)
    assert_same_logits(trainable(tmp_path, lora=2).model, theirs)

    narrow, wide = adapted(tmp_path, "auto"), adapted(tmp_path, "fp32")
    assert held(narrow) < 0.7 * held(wide)
    for model in (narrow, wide):
        model.loss(TOKENS, TOKENS).backward()
    assert_same_logits(narrow, wide)
    for mine, exact in zip(narrow.parameters(), wide.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, exact.grad)


def test_a_narrow_table_and_head_take_adapters(base):
    targets = {"lora_targets": ("embed_tokens", "lm_head")}
    assert_same_logits(adapted(base, "auto", **targets), adapted(base, "fp32", **targets))


def test_nf4_is_bitsandbytes_own_layer(monkeypatch):
    bnb = pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(frozen, "_PART", 1)  # three parts, the last one short
    ours = torch.nn.Sequential(torch.nn.Linear(128, 150)).requires_grad_(False)
    theirs = bnb.nn.Linear4bit(128, 150, quant_type="nf4", compress_statistics=False)
    theirs.load_state_dict(ours[0].state_dict())
    ours.head = None
    frozen.narrow(ours, "nf4")
    inputs = torch.randn(40, 128, requires_grad=True)
    outputs = [ours[0](inputs), theirs.to("cpu")(inputs)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), inputs) for y in outputs), atol=1e-4, rtol=1e-4
    )
    assert frozen.count_weights(ours) == 128 * 150 + 150


@pytest.mark.parametrize("is_on_hub", [False, True])
@pytest.mark.parametrize("dtype", ["auto", "nf4"])
def test_it_learns_resumes_identically_and_exports_what_was_scored(
    base, monkeypatch, dtype, is_on_hub
):
    if is_on_hub:  # checkpoints then leave the base out
        monkeypatch.setattr("steadyrun.models.hub.fetch", lambda *args: (base, "abc"))
    flags, folder = ("--base-dtype", dtype, "--val", base.parent / "text.txt"), base.parent
    train(base, "calm", *flags)
    with mock.patch.object(Updater, "update", crash_at_5), pytest.raises(toy.Crash):
        train(base, "killed", *flags)
    assert "Resuming" in train(base, "killed").err
    support.assert_identical(folder / "killed", folder / "calm")
    assert (
        support.rows(folder / "calm")[-1]["val/loss"] < support.rows(folder / "calm")[0]["val/loss"]
    )

    def loss(target, *flags):
        return support.cli("eval", target, folder / "text.txt", "--json", *flags).json["loss"]

    scored = loss(folder / "calm")
    support.cli("export", folder / "calm", folder / "out")
    monkeypatch.undo()
    assert loss(folder / "out") == pytest.approx(scored, abs=1e-5)
    assert {t.dtype for t in load_file(folder / "out/model.safetensors").values()} == {
        torch.float32
    }
    assert 0 < abs(loss(base, "--base-dtype", "nf4") - loss(base)) < 0.2


def test_a_large_model_generates_from_its_files_type_with_the_same_text(base, monkeypatch):
    train(base, "run")
    for target in (base, base.parent / "run"):
        wide = engine.load(str(target), Engine()).model
        with mock.patch.object(loading, "_SMALL", 0):
            narrow = engine.load(str(target), Engine()).model
        assert (frozen.is_narrow(narrow), frozen.is_narrow(wide)) == (True, False)
        assert_same_logits(narrow, wide, TOKENS[:, :4])
    assert support.cli("generate", base, "--tokens", 3, "--base-dtype=nf4", "--precision=bf16").out


def test_what_cannot_be_is_refused(base):
    assert "Add --lora" in train(base, "a", "--base-dtype=nf4", "--lora=none", status=2).err
    train(base, "b", "--steps", 1)
    assert "is in bf16" in train(base, "b", "--base-dtype=nf4", status=2).err


def test_a_file_whose_type_is_not_what_its_config_says_is_not_rounded(tmp_path):
    theirs = saved.save_with_transformers(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text()) | {"dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    opened = open_deferred(str(tmp_path), trust_remote_code=False)
    assert opened.dtype == "fp32"
    assert all(map(deferred.is_deferred, opened.model.parameters()))
    assert_same_logits(trainable(tmp_path, lora=2).model, theirs)


def test_a_frozen_base_is_hashed_once_and_never_copied(base):
    with (
        mock.patch.object(files, "checksum", wraps=files.checksum) as checksum,
        mock.patch.object(Snapshot, "_buffer", autospec=True, side_effect=Snapshot._buffer) as copy,
    ):
        train(base, "run")
    table = load_file(base / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    content = table.view(torch.uint8).numpy().tobytes()
    assert [bytes(call.args[0]) for call in checksum.call_args_list].count(content) == 1
    copied = [call.args[1] for call in copy.call_args_list if call.args[1].startswith("model/")]
    assert copied
    assert all("lora_" in name for name in copied)


def test_a_base_that_was_changed_after_all_is_still_found_out(tmp_path):
    def run(**options):
        (model := toy.model())[0].requires_grad_(False)
        return toy.run(tmp_path, model=model, save_frozen=False, **options)

    run(steps=3, hooks={"drift": toy.on_step(2, lambda r: r.model[0].weight.data.mul_(2))}).fit()
    with pytest.raises(sr.BadInput, match=r"frozen parameter 0\.weight"):
        run(steps=4).fit()


def offset_head():
    """Logits near -100, as GPT-2's are."""
    torch.manual_seed(0)
    hidden, head = torch.randn(64, 32), 0.3 * torch.randn(50, 32)
    hidden[:, 0], head[:, 0] = 50, -2
    return hidden, head, torch.randint(50, (64,))


def test_the_loss_in_bf16_keeps_the_differences_between_large_logits():
    hidden, head, targets = offset_head()
    gradients = []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            loss = cross_entropy(hidden.requires_grad_(), head, targets)
        gradients.append(torch.autograd.grad(loss, hidden)[0])
    assert (gradients[1] - gradients[0]).norm() < 0.01 * gradients[0].norm()


def test_the_heads_gradient_does_not_overflow_in_fp16():
    hidden, head = torch.full((4096, 8), 100.0), torch.zeros(5, 8, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        cross_entropy(hidden, head, torch.zeros(4096, dtype=torch.long)).backward()
    assert head.grad[:, 0].tolist() == pytest.approx([-80, 20, 20, 20, 20], rel=0.01)


def test_weights_are_halved_before_they_move_and_the_head_stays_exact(tmp_path):
    saved.save_gpt2(tmp_path, model := saved.tiny_gpt2())
    moved = []

    def note(self, device):
        moved.extend(parameter.dtype for parameter in self.parameters())

    with mock.patch.object(type(model), "to", note):
        halved = engine.load(str(tmp_path), Engine(precision="bf16")).model
    assert set(moved) == {torch.bfloat16}
    hidden = halved(TOKENS)
    torch.testing.assert_close(halved.logits(hidden), hidden.float() @ model.head.T)


def test_a_narrow_export_is_merged_a_layer_at_a_time_to_the_same_weights(base):
    train(base, "run")
    wide, narrow = (
        loading.open_target(Target(str(base.parent / "run")), trust_remote_code=False, dtype=dtype)
        for dtype in ("fp32", "bf16")
    )
    assert narrow.model.net.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    rounded = [opened.model.bfloat16().state_dict() for opened in (wide, narrow)]
    torch.testing.assert_close(*rounded, atol=0, rtol=0)
