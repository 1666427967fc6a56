"""The compiled forward pass beside torch's own, and beside transformers."""

import copy
import functools
import os
import pydoc_data.topics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from steadyrun.errors import Error
from steadyrun.models import frozen
from steadyrun.models.generation.native import layers, library, machine_code, step
from steadyrun.models.generation.native.layers import Matrix, accelerate, quantize
from steadyrun.models.generation.native.library import Library
from steadyrun.models.generation.sampling import Engine, Sampling
from steadyrun.models.generation.stream import stream
from steadyrun.models.hub import import_transformers
from steadyrun.models.wrapper import Wrapper
from steadyrun.recipes.lm import engine
from tests.models.saved_models import TOKENIZER, TOKENS, logits, save_with_transformers, shake
from tests.models.small_models import batch_of, small_gpt2

pytestmark = pytest.mark.slow

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}
LLAMAS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "yarn": ("llama", {"rope_parameters": YARN | {"rope_theta": 100.0}}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
}


@pytest.fixture(scope="module")
def built(pytestconfig):
    """Compiling takes ten seconds, so the result is kept between runs of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEADYRUN_CACHE", str(pytestconfig.cache.mkdir("native")))
        ready = Library()
        assert ready.wait()
        return ready, machine_code.cached_path()


@pytest.fixture(autouse=True)
def calls(built, monkeypatch):
    """Every model is large enough, and the code is ready. Lists the kernels that are run."""
    names, ready = [], copy.copy(built[0])
    monkeypatch.setattr(ready, "run", lambda *job: (names.append(job[0]), built[0].run(*job)))
    use(monkeypatch, ready)
    monkeypatch.setattr(layers, "_SMALLEST_LAYER", 0)
    monkeypatch.setattr(layers, "_SMALLEST_MODEL", 0)
    monkeypatch.setattr(step, "_LEAST_CAPACITY", 0)
    monkeypatch.delenv("STEADYRUN_KERNEL", raising=False)
    return names


@pytest.fixture
def threads(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    return torch.set_num_threads


def use(monkeypatch, chosen):
    for module in (layers, step):
        monkeypatch.setattr(module, "LIBRARY", chosen)


def gpt2(**changes):
    sizes = {"width": 32, "positions": 32, "vocab_size": TOKENIZER.vocab_size}
    return small_gpt2(**sizes | changes).eval().requires_grad_(False)


def from_transformers(kind, **changes):
    transformers = import_transformers()
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=TOKENIZER.vocab_size, **ends, **sizes | changes
    )
    torch.manual_seed(0)
    net = shake(transformers.AutoModelForCausalLM.from_config(config)).requires_grad_(False)
    return net, Wrapper(copy.deepcopy(net), {})


@torch.inference_mode()
def stepped(model, tokens=TOKENS, prompt=2):
    """The logits after the prompt, and after each later token."""
    take = step.NativeStep(model, *tokens.shape)
    parts = [tokens[:, :prompt], *tokens[:, prompt:].split(1, dim=1)]
    return torch.stack([take(part).clone() for part in parts], dim=1)


def close(ours, theirs):
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def sampled(model, **settings):
    sampling = Sampling(tokens=40, seed=1, ignore_end=True, **settings)
    return (piece.token for piece in stream(model, TOKENIZER, "the", sampling))


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16", "int8"])
@pytest.mark.parametrize("outputs", [1, 5, 401])
def test_a_product_is_the_plain_one(dtype, outputs, threads, calls):
    threads(3)
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, 80), torch.randn(outputs)
    weight[:, 7] = 0
    matrix = Matrix(weight.to(frozen.DTYPES.get(dtype, torch.float32)), bias, is_compiled=True)
    matrix = matrix.quantized() if dtype == "int8" else matrix
    assert (matrix.widened() - weight).norm() < 0.01 * weight.norm()
    for shape in [(1, 1), (3, 2), (16,), (2, 30), (0,)]:
        inputs = torch.randn(*shape, 160)[..., ::2]
        close(matrix(inputs), F.linear(inputs, matrix.widened(), bias))
    assert calls == ["product"] * 3


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"activation": "gelu", "tied": False, "inner": 48},
        {"activation": "relu", "scale_by_depth": True, "heads": 1},
        {"activation": "silu", "scale_by_width": False},
    ],
)
def test_gpt2_agrees_with_transformers(changes, calls):
    transformers, model = import_transformers(), gpt2(**changes)
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(**model.architecture.to_hf()))
    theirs.load_state_dict(model.hf_tensors(), strict=False)
    accelerate(model, int8=False)
    close(stepped(model), logits(theirs)[:, 1:])
    assert calls == ["forward"] * 11


@pytest.mark.parametrize("name", LLAMAS)
@pytest.mark.parametrize("prompt", [2, 9])
def test_a_llama_agrees_with_transformers_whoever_reads_the_prompt(name, prompt, calls):
    theirs, model = from_transformers(LLAMAS[name][0], **LLAMAS[name][1])
    accelerate(model, int8=False)
    close(stepped(model, prompt=prompt), logits(theirs)[:, prompt - 1 :])
    assert calls.count("forward") == {2: 11, 9: 3}[prompt]


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "int8"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_narrow_weights_give_what_the_plain_path_and_eval_give(family, dtype, calls):
    model = gpt2() if family == "gpt2" else from_transformers(family)[1]
    exact = logits(model)
    frozen.narrow(model, "fp32" if dtype == "int8" else dtype)
    scored = copy.deepcopy(model)
    if dtype == "int8":
        quantize(scored)
    plain = logits(scored)
    assert 0 < (plain - exact).norm() < 0.1 * exact.norm()
    accelerate(model, int8=dtype == "int8")
    close(stepped(model), plain[:, 1:])
    assert calls == ["forward"] * 11


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", {"sliding_window": 4}),
        ("llama", {"head_dim": 8}),
        ("llama", {"hidden_act": "tanh"}),
        ("gemma", {"head_dim": 16}),
    ],
)
def test_other_models_have_only_their_products_compiled(kind, changes, calls):
    theirs, model = from_transformers(kind, **changes)
    accelerate(model, int8=False)
    close(stepped(model), logits(theirs)[:, 1:])
    assert set(calls) == {"product"}


@pytest.mark.parametrize("kind", ["gemma2", "phi", "opt", "mamba", "openai-gpt"])
def test_unusual_heads_and_caches_survive(kind, tmp_path):
    theirs = save_with_transformers(tmp_path, kind)
    loaded = engine.load(str(tmp_path), Engine(device="cpu"))
    tokens, sampling = TOKENS[:1], Sampling(tokens=6, temperature=0, ignore_end=True)
    prompt = loaded.tokenizer.decode(tokens[0])
    for piece in stream(loaded.model, loaded.tokenizer, prompt, sampling):
        assert piece.token == theirs(tokens).logits[0, -1].argmax()
        tokens = F.pad(tokens, (0, 1), value=piece.token)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_seed_gives_one_text_whenever_the_code_is_ready(family, int8, calls, monkeypatch):
    model = gpt2() if family == "gpt2" else from_transformers(family)[1]
    accelerate(model, int8=int8)
    texts, counts = [], []
    for first in (0, 7, 100):
        text = []
        monkeypatch.setattr(layers.LIBRARY, "is_ready", lambda t=text, n=first: len(t) >= n)
        calls.clear()
        for token in sampled(model, samples=2, window=24):
            text.append(token)
        texts.append(text)
        counts.append(calls.count("forward"))
    assert texts[0] == texts[1] == texts[2]
    assert counts[0] > counts[1] > counts[2] == 0


def test_the_bits_do_not_depend_on_the_number_of_threads(threads):
    model = from_transformers("qwen3", head_dim=16)[1]
    accelerate(model, int8=True)
    threads(1)
    alone = stepped(model)
    for count in (2, 7):
        threads(count)
        assert torch.equal(stepped(model), alone)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_it_runs_on_torchs_threads_and_starts_none(threads):
    model = gpt2()
    accelerate(model, int8=False)
    threads(3)
    torch.ones(1 << 20).sum()
    before = set(os.listdir("/proc/self/task"))  # noqa: PTH208
    stepped(model)
    assert set(os.listdir("/proc/self/task")) <= before  # noqa: PTH208


def test_threads_may_share_a_model(threads):
    model = gpt2()
    accelerate(model, int8=True)
    threads(2)
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda _: list(sampled(model)), range(3)))
    assert texts == [list(sampled(model))] * 3


@pytest.mark.parametrize("int8", [False, True])
def test_a_broken_weight_is_reported(int8, calls):
    model = gpt2(activation="relu")
    model.h[0].mlp.c_fc.weight[3, 3] = torch.nan
    accelerate(model, int8=int8)
    with pytest.raises(Error, match="not finite"):
        list(sampled(model))
    assert calls == ["forward"]


def test_the_plain_kernel_can_be_asked_for(monkeypatch, calls):
    monkeypatch.setenv("STEADYRUN_KERNEL", "plain")
    model = gpt2()
    accelerate(model, int8=True)
    assert len(list(sampled(model))) == 40
    assert not calls


def test_a_sample_does_not_wait_for_the_compiler(monkeypatch, capfd):
    stuck = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    monkeypatch.setattr(library.subprocess, "Popen", lambda *_, **__: stuck)
    use(monkeypatch, Library())
    with stuck:
        model = gpt2()
        accelerate(model, int8=False)
        assert list(sampled(model)) == list(sampled(gpt2()))
        assert stuck.poll() is None
    assert not capfd.readouterr().err


def test_cached_code_is_ready_at_once_without_numba(built, monkeypatch):
    monkeypatch.setenv("STEADYRUN_CACHE", str(built[1].parents[1]))
    monkeypatch.setitem(sys.modules, "numba", None)
    assert Library().is_ready()


LINK_AMONG_HOLES = """
import mmap, pathlib, sys
from steadyrun.models.generation.native import machine_code

code = machine_code.read(pathlib.Path(sys.argv[1]))
linked = [machine_code.link(code)]
near = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(20_000)]
wall = mmap.mmap(-1, 8 << 30, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=0)
far = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(2_000)]
for hole in near[-30::3]:
    hole.close()
    linked.append(machine_code.link(code))
"""


def test_the_code_links_where_the_free_pages_lie_far_apart(built):
    result = subprocess.run([sys.executable, "-c", LINK_AMONG_HOLES, built[1]], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_damaged_code_and_another_users_are_not_loaded(built, tmp_path, monkeypatch):
    path, content = tmp_path / "code", built[1].read_bytes()
    for damaged in (b"", content[:-1], content[:99] + bytes([content[99] ^ 1]) + content[100:]):
        path.write_bytes(damaged)
        assert machine_code.read(path) is None
    assert machine_code.read(built[1])
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert machine_code.read(built[1]) is None


@pytest.mark.parametrize("cause", ["Numba is broken", "Not a directory"])
def test_without_compiled_code_it_warns_once_and_goes_on(cause, tmp_path, monkeypatch, capfd):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    if cause == "Not a directory":
        monkeypatch.setenv("STEADYRUN_CACHE", str(tmp_path / "numba.py"))
    use(monkeypatch, failing := Library())
    model = gpt2()
    accelerate(model, int8=False)
    assert not failing.wait()
    assert list(sampled(model)) == list(sampled(gpt2()))
    assert capfd.readouterr().err.count(cause) == 1


def test_a_quantized_model_drops_its_large_matrices():
    model = gpt2()
    quantize(model)
    assert "h.0.mlp.c_fc.weight" not in model.state_dict()
    assert model.h[0].mlp.c_fc.matrix.stored.dtype == torch.int8
    assert model.logits(model(batch_of(model, 1, 8)[0])).isfinite().all()


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_int8_costs_under_a_hundredth_of_the_loss(name):
    loaded = engine.load(name, Engine(device="cpu"))
    model = loaded.model
    tokens = torch.tensor(loaded.tokenizer.encode(pydoc_data.topics.topics["types"])[:385])
    exact = F.cross_entropy(logits(model, tokens[None, :-1])[0], tokens[1:]).item()
    quantize(model)
    rounded = F.cross_entropy(logits(model, tokens[None, :-1])[0], tokens[1:]).item()
    assert exact != rounded == pytest.approx(exact, rel=0.01)


def test_a_pretrained_llama_says_what_transformers_says(calls):
    from transformers import AutoModelForCausalLM

    name, prompt = "HuggingFaceTB/SmolLM2-135M", "The three largest cities of France are"
    loaded = engine.load(name, Engine(device="cpu"))
    tokens = torch.tensor([loaded.tokenizer.encode(prompt)])
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    greedy = theirs.generate(tokens, do_sample=False, max_new_tokens=8)[0, -8:].tolist()
    sampling = Sampling(tokens=14, temperature=0, window=16)
    ours = [piece.token for piece in stream(loaded.model, loaded.tokenizer, prompt, sampling)]
    assert ours[:8] == greedy
    assert calls == ["forward"] * 14
