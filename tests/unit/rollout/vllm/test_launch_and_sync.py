import pytest
from support.components import config_with

from rollgrove import InputError, RunError
from rollgrove.plan.placement import Placement
from rollgrove.rollout.vllm.verify import SyncCheck


def test_moves_below_the_noise_add_up_until_a_stale_server_shows():
    check = SyncCheck(0.05, 0.3)
    for step in range(10):
        check.verify("it", step, [-1.01 + 1e-6 * step], [-1 + 0.009 * step])
    with pytest.raises(RunError, match="after step 10"):
        check.verify("it", 10, [-1.01], [-0.89])


@pytest.mark.parametrize(
    ("settings", "devices"),
    [
        (["train.workers=5", "vllm.tensor_parallel=2"], [[0, 1], [2, 3]]),
        (["train.workers=2", "rollout.workers=3", "vllm.tensor_parallel=2"], [[2, 3], [4, 5], [6, 7]]),
    ],
)
def test_which_gpus_the_servers_get(settings, devices):
    placement = Placement(config_with(["rollout.engine=vllm", *settings]))
    placement.check_gpus(8)
    assert list(map(list, placement.server_devices(gpus=True))) == devices
    with pytest.raises(InputError, match=r"train\.workers=.* needs [58] GPUs, and this machine has 4"):
        placement.check_gpus(4)
