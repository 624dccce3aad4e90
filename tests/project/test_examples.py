"""The examples, against what transformers computes for the same weights and tokens."""

import dataclasses
import itertools
import json
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import (
    checkpoint,
    dsa,
    generate,
    hybrid,
    hybrid_stack,
    llama,
    pages,
    policy_gradient,
    qwen3_5,
    serve,
)
from examples.engine import Engine, Request
from reference.judge import assert_close
from tests.support import models
from tests.support.machine import leaving_to_gpu, on_gpu
from tests.support.problems import BF16, FP8, FP32

pytestmark = pytest.mark.usefixtures("default_numerics", "true_float32")

RECORDED = json.loads(
    (pathlib.Path(__file__).parents[1] / "fixtures/transformers.json").read_text()
)
TINY = dataclasses.replace(models.LLAMA3, eos_token_id=-1)


@pytest.fixture(scope="module")
def smollm2():
    try:
        return checkpoint.find(checkpoint.MODEL)
    except SystemExit as error:
        pytest.skip(f"It needs a download. {str(error).splitlines()[0]}")


def assert_agrees(logprobs, model, dtype):
    """Below float32, the measure is how far transformers itself strays in that dtype."""
    recorded, name = RECORDED[model], jnp.dtype(dtype).name
    got, want = np.asarray(logprobs, FP32), np.array(recorded["float32"])
    print(f"{model}, {name}: the largest error is {np.abs(got - want).max():.2g}")
    if dtype == FP32:
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-4)
    else:
        assert_close("logprobs", got, want, np.array(recorded[name]))


def poisoned(arrays):
    return jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), arrays)


def start(folder, dtype, num_pages, **limits):
    config, weights = llama.load(folder, FP32 if dtype == FP32 else BF16)
    cache = poisoned(llama.empty_cache(config, num_pages, 16, dtype))
    return Engine(config, weights, cache, **limits)


def score(engine, model):
    """Submits one request per step, so that they join a batch that is under way."""
    requests = [Request(x, len(forced), forced) for x, forced in RECORDED[model]["requests"]]
    for request in requests:
        engine.submit(request)
        engine.step()
    while engine.busy:
        engine.step()
    assert engine.allocator.num_free == engine.num_pages
    return [logprob for request in requests for logprob in request.logprobs]


@pytest.mark.parametrize("dtype", [FP32, *on_gpu(BF16, FP8)])
def test_smollm2_matches_transformers(smollm2, dtype):
    engine = start(smollm2, dtype, 12, max_requests=3, max_tokens=32)
    assert_agrees(score(engine, "smollm2"), "smollm2", dtype)
    assert engine.stats["shared"] == 2 * 16


def test_chat_template_matches_transformers(smollm2):
    recorded, tokenizer = RECORDED["smollm2"], checkpoint.Pretrained(smollm2)
    for prompt, (tokens, _) in zip(recorded["prompts"], recorded["requests"], strict=True):
        assert tokenizer.chat(recorded["system"], prompt) == tokens
    pieces = list(map(tokenizer.stream(), tokenizer.chat("", "\N{TOMATO}")))
    assert "user\n\N{TOMATO}\n" in "".join(pieces)


@pytest.mark.gpu
def test_real_model_answers(smollm2, capsys):
    serve.main(["--model", str(smollm2), "--system", "Be brief.", "What is the capital of France?"])
    assert re.search(r"(?s)Paris.* tokens/s", capsys.readouterr().out)


@pytest.fixture
def llama3(tmp_path):
    pytest.importorskip("transformers")
    models.save_llama3(tmp_path, RECORDED["llama3"]["config"])
    return tmp_path


@pytest.mark.parametrize("num_pages", [9, *on_gpu(64)])
@pytest.mark.parametrize("dtype", [FP8, *on_gpu(FP32, BF16)])
def test_scarce_pages_make_requests_wait_and_nothing_recompiles(llama3, dtype, num_pages):
    """The first request takes 8 pages, so with 9 the others reuse what it leaves."""
    engine, compiles = start(llama3, dtype, num_pages, max_requests=3, max_tokens=24), []
    assert engine.config == models.LLAMA3

    def listen(event, *_, **__):
        compiles.extend([event] * ("/compile/" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        logprobs = score(engine, "llama3")
        assert not compiles
        jax.jit(lambda: 0)()
        assert compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert_agrees(logprobs, "llama3", dtype)
    assert bool(engine.stats["short of pages"]) == (num_pages == 9)
    assert engine.stats["shared"] >= 32


def test_engine_and_rollout_agree_and_stop_at_the_end_of_text():
    weights, prompts = llama.random_weights(TINY, FP32), [[5, 9, 200], list(range(20))]
    endless = generate.generate(dataclasses.replace(TINY, eos_token_id=()), weights, prompts, 12)
    assert list(map(len, endless)) == [12, 12]
    assert len(set(endless[0] + endless[1])) > 4
    stop = endless[0][5]
    config = dataclasses.replace(TINY, eos_token_id=(999, stop))
    cache = llama.empty_cache(config, 4, 16, BF16)
    engine = Engine(config, weights, cache, max_requests=2, max_tokens=8)
    requests = [Request(prompt, 12) for prompt in prompts]
    for request in requests:
        engine.submit(request)
    lengths = []
    while engine.busy:
        engine.step()
        lengths.append([len(request.answer) for request in requests])
    assert lengths[:5] == [[0, 0], [1, 0], [2, 0], [3, 0], [4, 1]]  # No prompt holds an answer up.
    for request, answer in zip(requests, endless, strict=True):
        assert request.answer == answer[: [*answer, stop].index(stop) + 1]

    for message, bad in {
        "needs 5 pages, and may have 4": Request([1] * 60, 6),
        "needs a prompt": Request([], 1),
        r"tokens must be in \[0, 256\)": Request([1], 1, forced=[256]),
    }.items():
        with pytest.raises(ValueError, match=message):
            engine.submit(bad)
    assert not engine.busy


def score_alone(config, weights, prompt, samples, dtype):
    """Returns the engine's log-probabilities of samples, with one in the batch at a time."""
    cache = poisoned(llama.empty_cache(config, 256, 16, dtype))
    engine = Engine(config, weights, cache, max_requests=1, max_tokens=32)
    requests = [Request(prompt, len(sample.tokens), sample.tokens) for sample in samples]
    for request in requests:
        engine.submit(request)
    while engine.busy:
        engine.step()
    return np.concatenate([request.logprobs for request in requests]).astype(FP32)


def assert_scored_alike(config, weights, prompts, groups):
    """The measure is how far the engine strays with the rollout's bfloat16 cache."""
    got = np.concatenate([sample.logprobs for group in groups for sample in group]).astype(FP32)
    exact, rounded = (
        np.concatenate(
            [score_alone(config, w, *x, dtype) for x in zip(prompts, groups, strict=True)]
        )
        for w, dtype in ((jax.tree.map(lambda x: x.astype(FP32), weights), FP32), (weights, BF16))
    )
    print(
        "The largest errors, and the engine's:", abs(got - exact).max(), abs(rounded - exact).max()
    )
    assert_close("logprobs", got, exact, rounded)


@pytest.mark.parametrize("length", [13, *on_gpu(2061)], ids=["short", "worth_sharing"])
def test_samples_agree_with_scoring_each_alone_and_run_out_of_pages_harmlessly(length):
    config = dataclasses.replace(TINY, eos_token_id=tuple(range(16)))
    weights = llama.random_weights(config, FP32 if length < 100 else BF16)
    prompts = [[5 + i % 200 for i in range(length)], list(range(32))]
    samples = 4 if length < 100 else 32
    pool = length // 16 + 2 + samples * 9 // 4
    groups = generate.rollout(config, weights, prompts, 24, samples=samples, num_pages=pool)
    rows = [sample for group in groups for sample in group]
    ends = {
        "pages" if x.out_of_pages else "text" if x.tokens[-1] < 16 else len(x.tokens) for x in rows
    }
    assert ends == {"pages", "text", 24}
    assert_scored_alike(config, weights, prompts, groups)
    with pytest.raises(ValueError, match=r"prompts need \d+ pages, and the pool has 3"):
        generate.rollout(config, weights, prompts, 24, samples=samples, num_pages=3)


@pytest.mark.gpu
def test_smollm2s_samples_agree_with_scoring_each_alone(smollm2):
    config, weights = llama.load(smollm2)
    prompts = [prompt for prompt, _ in RECORDED["smollm2"]["requests"]]
    groups = generate.rollout(config, weights, prompts, 12, samples=4)
    assert len({tuple(sample.tokens) for sample in groups[1]}) > 1
    assert_scored_alike(config, weights, prompts, groups)


def test_the_trainer_has_the_samplers_bits_and_its_step_raises_the_objective():
    config = dataclasses.replace(TINY, invariant=True, block_rows=16)
    weights = llama.random_weights(config)
    episodes = policy_gradient.collect(config, weights, [[5] * 13, list(range(32))], 20, samples=3)
    stepped, before, logprobs = policy_gradient.train(config, weights, episodes, 0.1)
    np.testing.assert_array_equal(logprobs, episodes.logprobs)
    assert len(np.unique(logprobs)) > 100
    assert policy_gradient.train(config, stepped, episodes, 0.1)[1] > before + 0.01


@pytest.mark.gpu
def test_policy_gradient_example_counts_equal_bits(monkeypatch, capsys):
    monkeypatch.setattr(llama, "Config", lambda: TINY)
    policy_gradient.main(["--random-weights", "--max-new-tokens", "5"])
    assert "rows too: 80 of 80, at most 0 apart" in capsys.readouterr().out


def assert_updates_in_place(lowered, pools):
    """Each of the pools' layers is larger than all the scratch memory."""
    memory, pools = lowered.compile().memory_analysis(), jax.tree.leaves(pools)
    sizes = [x.size * x.dtype.itemsize for x in pools]
    assert memory.alias_size_in_bytes == sum(sizes)
    assert memory.temp_size_in_bytes < min(n // len(x) for n, x in zip(sizes, pools, strict=True))


@pytest.mark.parametrize("dtype", [FP32, *on_gpu(BF16, FP8)])
@pytest.mark.parametrize("unrolled", [False, True])
def test_no_layer_of_the_cache_is_copied(unrolled, dtype):
    weights = llama.random_weights(TINY, FP32 if dtype == FP32 else BF16)
    if unrolled:
        weights["layers"] = [{n: x[i] for n, x in weights["layers"].items()} for i in range(2)]
    cache = jax.eval_shape(lambda: llama.empty_cache(TINY, 2**18, 16, dtype))
    step = jax.jit(llama.step, static_argnums=0, donate_argnums=2)
    batch = np.zeros((2, 64), int), np.int32([1, 2]), np.int32([5, 900])
    assert_updates_in_place(step.lower(TINY, weights, cache, *batch), cache)


@pytest.mark.gpu
@pytest.mark.parametrize("cu_lens", [None, np.arange(3)], ids=["decode", "prefill"])
def test_no_layer_of_the_hybrid_pools_is_copied(cu_lens):
    config, pair = hybrid.Config(), np.int32([1, 2])
    memory = jax.eval_shape(lambda: hybrid_stack.empty_memory(config, 2**15, 2**15, BF16))
    batch = hybrid_stack.Batch(pair, cu_lens, pair, np.zeros((2, 8), int), pair)
    lowered = hybrid_stack.forward.lower(config, hybrid_stack.random_weights(config), memory, batch)
    assert_updates_in_place(lowered, memory)


def test_allocator_shares_only_pages_that_still_hold_the_prefix():
    rng, allocator, holds, held, shares = np.random.default_rng(0), pages.Allocator(12), {}, [], 0
    for _ in range(2000):
        tokens = rng.integers(2, size=rng.integers(1, 6)).tolist()
        keys = pages.prefix_keys(tokens, 1)
        shared = allocator.find(keys)
        assert [holds[x] for x in shared] == [tokens[: i + 1] for i in range(len(shared))]
        in_use = {page for taken in held for page in taken}
        assert allocator.num_free == 12 - len(in_use)
        if (taken := allocator.take(shared, len(tokens))) is None:
            assert len(in_use | set(shared)) + len(tokens) - len(shared) > 12
            allocator.release(held.pop(rng.integers(len(held))))
            continue
        assert not in_use & set(taken[len(shared) :])
        for i, page in enumerate(taken):
            holds[page] = tokens[: i + 1]
            allocator.offer(keys[i], page)
        held.append(taken)
        shares += len(shared)
    assert shares > 1000


@pytest.mark.gpu
def test_random_weights_need_no_download(monkeypatch, capsys):
    monkeypatch.setattr(llama, "Config", lambda: TINY)
    generate.main(["--random-weights", "--max-new-tokens", "3", "Hi"])
    assert "3 new tokens" in capsys.readouterr().out
    flags = ["--random-weights", "--fp8", "--pages", "12", "--max-new-tokens", "3"]
    serve.main([*flags, "Hi", "Good morning"])
    assert re.match(
        r"> Hi\n(\d+ ){3}\n\n> Good morning\n(\d+ ){3}\n\n6 new", capsys.readouterr().out
    )
    with pytest.raises(SystemExit, match=r"Cannot serve .* needs 16 pages, and may have 12"):
        serve.main([*flags, "x" * 110])


# No kernel multiplies a latent in float32, so a GPU warns that it uses XLA.
FP32_ON_XLA = pytest.param(FP32, marks=pytest.mark.filterwarnings("ignore:.*float32.*Using XLA"))


HYBRIDS = {
    "kimi_linear": hybrid.Config(),
    "deepseek_v3": models.DEEPSEEK_V3,
    "deepseek_v32": dsa.Config(),
    "qwen3_5": qwen3_5.Config(),
}


class Forcing:
    """Feeds recorded texts to a hybrid model, in pools full of NaN, beside an idle row."""

    def __init__(self, model, dtype):
        self.config = HYBRIDS[model]
        self.weights = hybrid_stack.random_weights(self.config, dtype)
        self.memory = poisoned(hybrid_stack.empty_memory(self.config, 32, 12, dtype))
        self.texts = [prompt + forced for prompt, forced in RECORDED[model]["requests"]]
        self.texts.insert(1, [])
        self.lens = np.zeros(4, int)
        self.logprobs = [[] for _ in self.texts]

    @property
    def left(self):
        return np.array([max(len(text) - 1, 0) for text in self.texts]) - self.lens

    def feed(self, counts, slots, *, width=None, accepted=None):
        """Each request gets so many true tokens. In decode, wrong drafts fill its `width`."""
        offsets = width * np.arange(5) if width else np.cumsum([0, *counts])
        tokens = np.full(4 * width if width else 80, 7)
        for row, count in enumerate(counts):
            tokens[offsets[row] :][:count] = self.texts[row][self.lens[row] :][:count]
        live = np.array(counts) > 0
        table = np.random.default_rng(0).permutation(32).reshape(4, 8)
        rows = np.where(live, self.lens + np.diff(offsets), 0), table, np.where(live, slots.T, -1).T
        batch = hybrid_stack.Batch(tokens, None if width else offsets, *rows, accepted)
        logits, self.memory = hybrid_stack.forward(self.config, self.weights, self.memory, batch)
        found = np.asarray(jax.nn.log_softmax(logits))
        for row, count in enumerate(counts):
            following = self.texts[row][self.lens[row] + 1 :][:count]
            self.logprobs[row] += list(found[offsets[row] + np.arange(count), following])
        self.lens += counts


@pytest.mark.parametrize("dtype", [FP32_ON_XLA, *on_gpu(BF16)])
@pytest.mark.parametrize("model", leaving_to_gpu(HYBRIDS, "kimi_linear"))
def test_hybrid_model_matches_transformers(model, dtype):
    """Two chunks of prefill, then decode. Qwen3.5 ends in rounds of drafts that are rolled back."""
    forcing, slots = Forcing(model, dtype), np.array([[4, 9, 7], [-1] * 3, [0, 6, 11], [2, 10, 8]])
    forcing.feed([70, 0, 2, 0], slots[:, 0])
    forcing.feed([30, 0, 1, 40], slots[:, 0])
    while forcing.left.max() > (15 if model == "qwen3_5" else 0):
        forcing.feed(forcing.left.clip(0, 1), slots[:, 0], width=1)
    accepted = np.ones(4, int)
    for width, counts in itertools.cycle([(3, [1, 0, 2, 3]), (3, [3, 0, 1, 2]), (2, [2, 0, 2, 1])]):
        if not (counts := np.minimum(counts, forcing.left)).any():
            break
        forcing.feed(counts, slots, width=width, accepted=accepted)
        accepted = counts.clip(1)
    assert_agrees(np.concatenate(forcing.logprobs), model, dtype)
    assert jnp.isnan(forcing.memory.states[:, [1, 3, 5]]).all()
    assert jnp.isnan(forcing.memory.recent[:, [1, 3, 5]]).all()


SHORT_STACK = hybrid_stack.KDA, hybrid_stack.ATTENTION


@pytest.mark.gpu
def test_hybrid_example_runs(monkeypatch, capsys):
    small = hybrid.Config(layer_types=SHORT_STACK, v_head_dim=32)
    monkeypatch.setattr(hybrid, "Config", lambda: small)
    hybrid.main([])
    assert len(re.findall(r"\[(?:\d+, ){11}\d+\]", capsys.readouterr().out)) == 6


@pytest.mark.filterwarnings("ignore:.*float32.*Using XLA")
def test_forked_hybrid_samples_agree_with_scoring_each_alone():
    config = hybrid.Config(layer_types=SHORT_STACK, v_head_dim=32)
    weights, prompts = (
        hybrid_stack.random_weights(config, FP32),
        [b"A prompt past a page", b"x" * 20],
    )
    tokens, logprobs = hybrid.sample(config, weights, prompts, samples=2, length=4)
    assert len(set(map(tuple, tokens))) == 4
    for row, (answer, got) in enumerate(zip(tokens, logprobs, strict=True)):
        memory = poisoned(hybrid_stack.empty_memory(config, 2, 1, FP32))
        text = np.array([*prompts[row // 2], *answer])
        held = np.array([[0, 1]]), np.array([0])
        batch = hybrid_stack.Batch(text, np.array([0, 24]), np.array([24]), *held)
        logits, _ = hybrid_stack.forward(config, weights, memory, batch)
        want = jax.nn.log_softmax(logits)[np.arange(19, 23), answer]
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-4)


@pytest.mark.gpu
def test_right_drafts_give_the_same_answer_in_fewer_rounds(monkeypatch, capsys):
    small = qwen3_5.Config(layer_types=SHORT_STACK)
    monkeypatch.setattr(qwen3_5, "Config", lambda: small)
    qwen3_5.main([])
    slow, fast = re.findall(r"(\[.*\]) in (\d+) rounds", capsys.readouterr().out)
    assert slow[0] == fast[0]
    assert (slow[1], fast[1]) == ("11", "5")
