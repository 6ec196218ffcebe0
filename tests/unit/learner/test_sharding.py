import pytest
import torch
from support.components import Recording, group_of, micro_batches_of, uneven_groups
from support.models import tiny_model
from support.reference import relative_error

from rollgrove.model.attention.prefix_tree import build_prefix_tree


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("budget", [300, 100_000])
def test_ranks_get_equal_passes_and_like_numbers_of_tokens(size, budget):
    lengths = torch.randint(5, 60, (6, 16), generator=torch.Generator().manual_seed(0)).tolist()
    groups = [
        group_of([prompt] * 30, [[first] * length for first, length in enumerate(row)], list(map(float, range(16))))
        for prompt, row in enumerate(lengths)
    ]
    shares = micro_batches_of(groups, budget, size)
    sizes = [
        [len(build_prefix_tree([s.inputs for s in batch.sequences]).tokens) for batch in share] for share in shares
    ]
    assert len(set(map(len, sizes))) == 1 and max(map(max, sizes)) <= budget
    assert sum(len(batch.sequences) for share in shares for batch in share if batch.sample_indices) == 96
    assert sum(map(max, zip(*sizes, strict=True))) < 1.25 * sum(map(sum, sizes)) / size


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_offloading_frees_the_device_and_changes_nothing(device):
    plain, offloaded = (
        Recording(tiny_model().to(device), ["algorithm.kl_coef=0.3"], offload=on) for on in (False, True)
    )
    for learner in (plain, offloaded, plain, offloaded):
        learner.step([uneven_groups()], 1e-2)
    assert relative_error(offloaded.gradients[1], plain.gradients[1]) < 1e-5
    assert not any(
        weight.untyped_storage().nbytes()
        for weight in offloaded.trainer._frozen["reference"]._policy.model.parameters()
    )
    assert all(tensor.is_cpu for key, tensor in offloaded.trainer.optimizer.state() if key.startswith("exp_avg"))
