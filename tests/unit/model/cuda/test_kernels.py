"""Tests of each GPU kernel against its torch reference, and of the references against the definitions."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from support.reference import relative_error

from rollgrove.model.attention.interface import AttentionOptions
from rollgrove.model.attention.prefix_tree import build_prefix_tree
from rollgrove.model.attention.tree_attention import TreeLayout
from rollgrove.model.cuda import flash_attention, reference
from rollgrove.model.cuda.inputs import PAGE_TOKENS, LogitTransform, PagedLayerKV, SamplingBatch, pages_for
from rollgrove.model.cuda.operators import ALL_KERNELS, select_operators

pytestmark = pytest.mark.gpu
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "bf16"])


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return select_operators(ALL_KERNELS)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to("cuda", dtype)


def assert_same_with_gradients(ours, plain, inputs, tolerance):
    """`plain` gets the same values in fp32."""
    results = []
    for function, leaves in ((ours, inputs), (plain, [each.float() for each in inputs])):
        leaves = [each.detach().requires_grad_() for each in leaves]
        outputs = function(*leaves)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        torch.manual_seed(1)
        upstream = [randn(*output.shape, dtype=torch.bfloat16).to(output.dtype) for output in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual.detach().float(), expected.detach().float()) < tolerance


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1, 8), (1, 85, 96), (33, 3, 24), (1, 3, 128), (1, 2, 5000)])
def test_norm(kernels, shape, dtype, monkeypatch):
    monkeypatch.setattr("rollgrove.model.cuda.kernels.norm._MAX_BACKWARD_PROGRAMS", 2)  # so each has several tiles
    options = {"eps": 1e-2, "offset": 1.0, "dtype": dtype}
    inputs = randn(*shape[:-2], 2 * shape[-2], shape[-1], dtype=dtype)[..., : shape[-2], :]  # as of a fused projection
    functions = partial(kernels.rms_norm, **options), partial(reference.rms_norm, **options)
    assert_same_with_gradients(*functions, [inputs, randn(shape[-1])], TOLERANCES[dtype])


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "size", "pairs"),
    [(1, 1, 1, 8, 4), (50, 7, 1, 24, 12), (9, 12, 2, 128, 64), (9, 4, 2, 128, 48), (3, 2, 2, 64, 4)],
)
def test_rotary(kernels, tokens, heads, key_heads, size, pairs, dtype):
    angles = randn(tokens, 2 * pairs)
    options = {"cos": angles.cos()[:, :pairs], "sin": angles.sin()[:, :pairs]}
    states = randn(tokens, heads + key_heads, size, dtype=dtype).split([heads, key_heads], 1)
    functions = partial(kernels.rotary, **options), partial(reference.rotary, **options)
    assert_same_with_gradients(*functions, states, TOLERANCES[dtype])


@each_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize(("tokens", "size"), [(1, 3), (45, 48), (3, 2500)])
def test_gated_activation(kernels, tokens, size, activation, dtype):
    functions = (partial(each.gated_activation, activation=activation) for each in (kernels, reference))
    states = (30 * randn(1, tokens, 2 * size, dtype=dtype) ** 3).chunk(2, -1)  # some far enough to overflow exp()
    assert_same_with_gradients(*functions, states, TOLERANCES[dtype])


@pytest.mark.parametrize("transform", [LogitTransform(1.0, None, 1.0), LogitTransform(0.5, 4.0, 0.7)])
@pytest.mark.parametrize(("rows", "vocabulary"), [(9, 2), (200, 25), (3, 4096), (3, 4097), (2, 50_257)])
def test_logprobs_and_their_gradient(kernels, rows, vocabulary, transform):
    logits = (5 * randn(rows, vocabulary)).requires_grad_()
    grad = randn(2, rows)
    targets = torch.linspace(0, vocabulary - 1, rows).long().cuda()
    scores = logits * transform.scale
    scores = torch.tanh(scores / transform.softcap) * transform.softcap if transform.softcap else scores
    logprobs = (scores / transform.temperature).log_softmax(-1)
    expected = torch.stack([logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)])
    (expected_gradient,) = torch.autograd.grad(expected, logits, grad)
    for operators in (kernels, reference):
        statistics = operators.token_logprobs(logits.detach(), targets, transform)
        assert (statistics[:2] - expected).abs().max() < 1e-4
        gradient = operators.logits_gradient(logits.detach(), targets, transform, statistics, grad, torch.float32)
        assert relative_error(gradient, expected_gradient) < 1e-5


def dense_attention(query, key, value, visible, options):
    """Compute attention by its definition, in fp32. `visible` is [queries, keys]."""
    key, value = (states.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * options.scale
    scores = torch.tanh(scores / options.softcap) * options.softcap if options.softcap else scores
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if options.sinks is None else options.sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def paged_attention_error(operators, lengths, heads, key_heads, sizes, dtype, spoil=lambda table: None, **options):
    """The largest error of any row. Pages are shuffled, and all slots that a row must not read hold NaN."""
    options = AttentionOptions(sizes[0] ** -0.5, **({"window": None, "softcap": None} | options))
    counts = [pages_for(length) for length in lengths]
    pages = (torch.randperm(sum(counts)) + 1).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True).int().cuda()
    states = [randn((sum(counts) + 1) * PAGE_TOKENS, key_heads, size, dtype=dtype).fill_(torch.nan) for size in sizes]
    cache = PagedLayerKV(*states, torch.tensor([each.data_ptr() for each in states]).cuda())
    query = randn(len(lengths), 2 * heads, sizes[0], dtype=dtype)[:, heads:]
    expected = []
    for row, length in enumerate(lengths):
        positions = torch.arange(length).cuda()
        key, value = (randn(length, key_heads, size, dtype=dtype) for size in sizes)
        if length:
            slots = table[row].long()[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
            operators.write_kv(cache, slots, key, value)
            visible = positions >= length - (options.window or length)
            expected.append(dense_attention(query[row, None], key, value, visible, options)[0])
    spoil(table)
    output = operators.paged_attention(query, cache, table, torch.tensor(lengths).cuda(), options).float()
    is_padding = torch.tensor(lengths).cuda() == 0
    assert not output[is_padding].any()
    return max(relative_error(*pair) for pair in zip(output[~is_padding], expected, strict=True))


BOUNDARIES = [1, 0, 2, 63, 64, 65, 127, 128, 129]


@each_dtype
@pytest.mark.parametrize(
    ("lengths", "heads", "key_heads", "sizes", "options"),
    [
        (BOUNDARIES, 4, 2, (16, 16), {}),
        (BOUNDARIES, 7, 1, (8, 8), {"window": 64}),
        ([1, 1000, 4097], 6, 1, (32, 32), {}),
        ([5, 300, 2500], 3, 1, (16, 16), {"window": 701, "softcap": 1.5}),
        ([1, 70], 9, 3, (80, 80), {"window": 1}),
        ([1, 70], 20, 1, (24, 16), {}),
        ([3, 70], 2, 2, (256, 256), {"softcap": 3.0}),
        ([3, 70], 2, 1, (320, 320), {}),
        ([1, 0, 600], 10, 2, (64, 64), {"sinks": True, "window": 300}),
    ],
)
def test_paged_attention(kernels, lengths, heads, key_heads, sizes, options, dtype):
    options = options | {"sinks": 2 * randn(heads) if "sinks" in options else None}
    for operators in (kernels, reference):
        assert paged_attention_error(operators, lengths, heads, key_heads, sizes, dtype, **options) < TOLERANCES[dtype]


def test_a_planted_wrong_page_is_seen(kernels):
    def swap(table):
        table[0, 40] = table[1, 40]

    assert paged_attention_error(kernels, [3000, 3000], 2, 1, (16, 16), torch.bfloat16, swap) > 10 * 1e-2


def tree_attention_matches(layout_class, lengths, heads, key_heads, size, dtype, **options):
    """A prompt with completions of these lengths, of which two open alike, and a second tree of one token."""
    prompt = np.arange(lengths[0])
    rng = np.random.default_rng(0)
    completions = [np.r_[number, rng.integers(99, size=length - 1)] for number, length in enumerate(lengths[1:])]
    completions.append(np.r_[completions[-1][: lengths[-1] // 2], 999, 7])
    tree = build_prefix_tree([*(np.r_[prompt, completion] for completion in completions), np.array([5000])])
    places, ends, positions = (torch.tensor(a).cuda() for a in (range(len(tree.ends)), tree.ends, tree.positions))
    options = AttentionOptions(size**-0.5, **({"window": None, "softcap": None} | options))
    visible = (places <= places[:, None]) & (places[:, None] < ends)
    visible &= positions[:, None] - positions < (options.window or len(places))
    states = [randn(len(places), number, size, dtype=dtype) for number in (heads, key_heads, key_heads)]
    ours = partial(layout_class(tree, torch.device("cuda")).attend, options=options)
    plain = partial(dense_attention, visible=visible, options=options)
    assert_same_with_gradients(ours, plain, states, TOLERANCES[dtype])


@pytest.fixture
def flash_calls(monkeypatch):
    """Record the number of kernel calls of each layer that reaches FlashAttention."""
    calls = []
    apply = flash_attention._FlashAttention.apply
    monkeypatch.setattr(flash_attention._FlashAttention, "apply", lambda *a: calls.append(len(a[3])) or apply(*a))
    return calls


@pytest.mark.parametrize(
    ("lengths", "heads", "key_heads", "size", "window"),
    [
        ([1, 1, 1], 2, 1, 8, None),
        ([64, 63, 65, 128], 7, 1, 24, None),
        ([70, 1, 200, 30], 6, 2, 128, 17),
        ([70, 5, 30], 2, 2, 256, 2),
        ([700, 2300, 129], 3, 1, 16, None),
    ],
)
def test_tree_attention_is_one_fused_call(lengths, heads, key_heads, size, window, flash_calls):
    layout = flash_attention.FlashTreeLayout
    tree_attention_matches(layout, lengths, heads, key_heads, size, torch.bfloat16, window=window)
    assert flash_calls == [1]


def test_many_completions_of_a_long_prompt_take_several_calls(flash_calls, monkeypatch):
    monkeypatch.setattr(flash_attention, "_MIN_GATHER_LIMIT", 1)
    tree_attention_matches(flash_attention.FlashTreeLayout, [400, *[3] * 20], 4, 2, 16, torch.bfloat16)
    assert flash_calls[0] > 10


@pytest.mark.parametrize(
    ("size", "dtype", "options"),
    [
        (16, torch.bfloat16, {"softcap": 1.5, "window": 100}),
        (12, torch.bfloat16, {"sinks": True}),
        (320, torch.bfloat16, {}),
        (12, torch.bfloat16, {"window": 100}),
        (16, torch.float32, {"sinks": True, "softcap": 2.0}),
        (16, torch.float32, {}),
    ],
)
def test_layers_that_the_fused_call_cannot_serve(size, dtype, options, flash_calls):
    options = options | {"sinks": randn(6) if "sinks" in options else None}
    tree_attention_matches(flash_attention.FlashTreeLayout, [70, 300, 1, 1100], 6, 2, size, dtype, **options)
    assert not flash_calls


@pytest.mark.parametrize(("size", "dtype"), [(16, torch.float32), (264, torch.bfloat16)])
def test_flash_attention_refuses_what_we_never_send_it(size, dtype):
    attention = flash_attention.VarlenAttention([3], [np.arange(3)], torch.device("cuda"))
    with pytest.raises(RuntimeError, match="FlashAttention"):
        attention(*randn(3, 3, 2, size, dtype=dtype), AttentionOptions(1.0, None, None))


def test_a_planted_wrong_mask_is_seen(monkeypatch):
    arguments = flash_attention._mask_arguments
    monkeypatch.setattr(
        flash_attention, "_mask_arguments", lambda o: arguments(AttentionOptions(o.scale, o.window + 1, None))
    )
    tree_attention_matches(TreeLayout, [70, 5, 30], 2, 1, 16, torch.bfloat16, window=17)
    with pytest.raises(AssertionError):
        tree_attention_matches(flash_attention.FlashTreeLayout, [70, 5, 30], 2, 1, 16, torch.bfloat16, window=17)


def batch_of(rows, temperature=1.0, top_p=1.0, top_k=0, counter=0):
    columns = (torch.as_tensor(value).expand(rows).contiguous() for value in (temperature, top_p, top_k))
    seeds = torch.from_numpy(np.random.default_rng(0).integers(2**63, size=rows))
    return SamplingBatch(*(each.cuda() for each in (*columns, seeds, torch.full((rows,), counter))))


def draw(operators, logits, batch):
    return operators.sample_tokens(logits, batch, operators.truncation_thresholds(logits, batch))


def test_philox_gives_its_published_test_vectors():
    zeros = torch.zeros(1, dtype=torch.int64).cuda()
    ones = torch.full((1,), 2**32 - 1).cuda()
    assert int(reference.philox(zeros, (zeros,) * 4)) == 0x6627E8D5
    assert int(reference.philox(zeros - 1, (ones,) * 4)) == 0x408F276D


@pytest.mark.parametrize("vocabulary", [2, 25, 1024, 1025, 5000])
def test_sampling_draws_what_the_reference_draws(kernels, vocabulary):
    settings = [1.0, 0.0, 0.6, 1.5, 1.0, 0.8], [1.0, 1.0, 0.9, 1.0, 0.01, 0.5], [0, 0, 0, 7, 0, 10**6]
    logits = 2 * randn(6, vocabulary) - 3
    batch = batch_of(6, *settings, counter=77)
    logits[3] = logits[3].round()  # ties at the edge of top-k
    thresholds = [each.truncation_thresholds(logits, batch)[:, None] for each in (kernels, reference)]
    assert torch.equal(logits >= thresholds[0], logits >= thresholds[1])
    for each in (thresholds[0][:, 0], None):
        (tokens, logprobs), (expected, _) = (ops.sample_tokens(logits, batch, each) for ops in (kernels, reference))
        assert tokens.tolist() == expected.tolist() and tokens[1] == logits[1].argmax()
        exact = (logits / torch.where(batch.temperature > 0, batch.temperature, 1)[:, None]).log_softmax(-1)
        assert (logprobs - exact.gather(1, tokens[:, None])[:, 0]).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        ({"top_k": 2}, [4 / 7, 3 / 7, 0, 0]),
        ({"top_p": 0.75}, [4 / 9, 3 / 9, 2 / 9, 0]),
        ({"top_k": 3, "top_p": 0.75}, [4 / 7, 3 / 7, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_frequencies(options, expected):
    places = [1029, 3, 4, 1024]  # two in each block of the vocabulary
    draws = 3000
    logits = torch.full((draws, 1030), -torch.inf)
    logits[:, places] = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    seen = Counter(draw(reference, logits.cuda(), batch_of(draws, **options))[0].tolist())
    assert set(seen) == {place for place, share in zip(places, expected, strict=True) if share}
    assert [seen[place] / draws for place in places] == pytest.approx(expected, abs=0.03)


def test_a_draw_depends_on_its_seed_and_counter_and_not_on_the_batch(kernels):
    logits = randn(1, 1500).expand(4, -1)
    batch = batch_of(4)
    tokens = draw(kernels, logits, batch)[0].tolist()
    assert draw(kernels, logits[2:3], SamplingBatch(*(column[2:3] for column in batch)))[0].tolist() == tokens[2:3]
    assert len({*tokens, *draw(kernels, logits, batch_of(4, counter=1))[0].tolist()}) == 8


def test_logits_that_are_nan_give_a_valid_token_and_no_logprob(kernels):
    logits = torch.full((2, 1500), torch.nan).cuda()
    for operators in (kernels, reference):
        tokens, logprobs = draw(operators, logits, batch_of(2, [1.0, 0.0], [0.9, 1.0]))
        assert 0 <= tokens.min() <= tokens.max() < 1500 and not logprobs.isfinite().any()
