"""FSDP2 ranks against the plain implementation, and what it takes to feed and save them."""

import asyncio
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import reference
import torch
from parts import Recording, at_once, config_with, group_of, learner_of, uneven_groups
from reference import PlainTrainer, relative_error
from safetensors.torch import load_file
from test_parity import score_for
from tiny import FAST, PLAIN, save_tiny, tiny_model
from transformers import AutoModelForCausalLM

from rollgrove.learner.batches import Batcher
from rollgrove.learner.trainer import Blueprint
from rollgrove.model import writing
from rollgrove.model.forest import build_forest
from rollgrove.model.memory import Budgets
from rollgrove.model.outline import outline_of, stand_in
from rollgrove.model.probe import find_route
from rollgrove.model.source import find_model
from rollgrove.model.weights import Bucket, checksum
from rollgrove.warden import LOOPBACK_INTERFACE

RANKS = 3
TWO_SAMPLES = [group_of([4, 5, 6], [[7], [8, 9, 10]], [0.0, 1.0])]
# Family, groups, budget, recomputation.
CASES = {family: (family, uneven_groups(), 1000, False) for family in FAST | PLAIN} | {
    "small micro-batches": ("llama-tied", uneven_groups(), 20, False),
    "one sample a pass, recomputed": ("gemma2", uneven_groups(), 1, True),
    "fewer samples than ranks": ("qwen3-moe", TWO_SAMPLES, 1000, False),
    "onednn": ("phi", uneven_groups(), 40, False),
    "onednn, recomputed": ("llama-tied", uneven_groups(), 40, True),
}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """Two steps of each case, with KL, offloading, and no momentum, so that AdamW's first moment is the gradient."""
    folder, cases = tmp_path_factory.mktemp("ranks"), {}
    config = config_with(["algorithm.kl_coef=0.3", "train={max_grad_norm: null, betas: [0, 0.9]}"])
    for name, (family, groups, budget, recompute) in CASES.items():
        start = find_model(str(save_tiny(folder / name, family))).mapped()
        outline = outline_of(start, rebuild=True)
        route = find_route(stand_in(outline, start), 1000)
        blueprint = Blueprint(outline, route, torch.float32, config, Budgets(budget, 100, recompute, offload=True))
        shares = Batcher(1 if route.plain_reason else budget, RANKS, True).prepare([groups], 0, None).shares
        cases[name] = blueprint, Bucket(start.named_parameters()), [shares, shares]
    (folder / "cases.pickle").write_bytes(pickle.dumps(cases))
    command, env = [sys.executable, Path(__file__).with_name("ranks.py"), folder], os.environ.copy()
    env["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    ranks = [subprocess.Popen([*command, str(rank), str(RANKS)], env=env) for rank in range(RANKS)]
    try:
        assert [rank.wait(400) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    return cases, pickle.loads((folder / "results-0.pickle").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_three_ranks_have_the_plain_gradient(sharded, case):
    (family, groups, *_), (cases, results) = CASES[case], sharded
    assert (cases[case][0].route.plain_reason is None) == (family in FAST)
    plain = PlainTrainer(tiny_model(family), kl_coef=0.3, score=score_for(family))
    for report, moments, scores, weights, checksums, held in results[case]:
        plain.step([groups], 0.0)
        names = [name for name, _ in plain.model.named_parameters()]
        gradient = torch.cat([moments[f"exp_avg/{name}"].flatten() for name in names])
        assert relative_error(gradient, plain.gradients[-1]) < 1e-5
        assert report.norms == pytest.approx([float(gradient.norm())], rel=1e-5)
        assert checksums == {name: int(checksum(weight, torch.float32)) for name, weight in weights.items()}
        assert held < 0.5 * len(gradient)  # of four experts, the first rank has two
        plain.model.load_state_dict(weights, strict=False)
        assert scores == pytest.approx(reference.logprobs(plain.model, [([4], [5, 6, 7])])[0].tolist(), abs=1e-4)


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("budget", [300, 100_000])
def test_ranks_get_equal_passes_and_like_numbers_of_tokens(ranks, budget):
    lengths = torch.randint(5, 60, (6, 16), generator=torch.Generator().manual_seed(0)).tolist()
    groups = [
        group_of([prompt] * 30, [[first] * length for first, length in enumerate(row)], list(map(float, range(16))))
        for prompt, row in enumerate(lengths)
    ]
    shares = [share.updates[0].batches for share in Batcher(budget, ranks, True).prepare([groups], 0, None).shares]
    sizes = [[len(build_forest([s.inputs for s in batch.sequences]).tokens) for batch in share] for share in shares]
    assert len(set(map(len, sizes))) == 1 and max(map(max, sizes)) <= budget
    assert sum(len(batch.sequences) for share in shares for batch in share if not batch.filler) == 96
    assert sum(map(max, zip(*sizes, strict=True))) < 1.25 * sum(map(sum, sizes)) / ranks


def test_an_outline_has_no_weights_and_the_buffers_of_an_fp32_load(tmp_path):
    source = find_model(str(save_tiny(tmp_path, "gemma3", torch.bfloat16)))
    start, whole = source.mapped(), source.load(torch.device("cpu"))
    outline = outline_of(start, rebuild=True)
    assert {weight.dtype for weight in start.parameters()} == {torch.bfloat16}
    assert all(weight.is_meta and weight.dtype == torch.float32 for weight in outline.parameters())
    assert all(torch.equal(buffer, whole.get_buffer(name)) for name, buffer in outline.named_buffers())
    twin = stand_in(outline, start).model
    assert twin.layers[0].mlp.up_proj.weight.data_ptr() == twin.layers[1].mlp.up_proj.weight.data_ptr()


def test_files_more_precise_than_their_config_are_not_rounded(tmp_path):
    config = save_tiny(tmp_path) / "config.json"
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    assert torch.equal(find_model(str(tmp_path)).mapped().lm_head.weight, tiny_model().lm_head.weight)


@pytest.mark.parametrize("untie", [False, True])
@pytest.mark.parametrize("family", ["llama-tied", "mixtral", "gpt2"])
def test_a_model_written_in_parts_is_what_transformers_writes(tmp_path, monkeypatch, family, untie):
    monkeypatch.setattr(writing, "FILE_BYTES", 30_000)
    start, folder = find_model(str(save_tiny(tmp_path / "start", family))).mapped(), tmp_path / "parts"
    folder.mkdir()
    outline, learner = outline_of(start, rebuild=True), learner_of(tiny_model(family))[0]
    asyncio.run(writing.write_model(folder, outline, learner, at_once, torch.float32, untie=untie))
    names = {name for path in folder.glob("*.safetensors") for name in load_file(path)}
    assert names == set(load_file(tmp_path / "start/model.safetensors")) | ({"lm_head.weight"} if untie else set())
    loaded, tokens = AutoModelForCausalLM.from_pretrained(folder), torch.tensor([[4, 5, 6]])
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert loaded.config.tie_word_embeddings == (family != "mixtral" and not untie)
    assert torch.allclose(loaded(tokens).logits, tiny_model(family)(tokens).logits, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloading_frees_the_device_and_changes_nothing(device):
    plain, parked = (Recording(tiny_model().to(device), ["algorithm.kl_coef=0.3"], offload=on) for on in (False, True))
    for learner in (plain, parked, plain, parked):
        learner.step([uneven_groups()], 1e-2)
    assert relative_error(parked.gradients[1], plain.gradients[1]) < 1e-5
    assert not any(weight.untyped_storage().nbytes() for weight in parked.trainer._reference.model.parameters())
    assert all(tensor.is_cpu for key, tensor in parked.trainer.optimizer.state() if key.startswith("exp_avg"))
