import asyncio
import logging

import pytest
from support.components import closed_port, config_with

from rollgrove import InputError, RunError
from rollgrove.plan.placement import Placement
from rollgrove.rollout.vllm.client import VllmServer
from rollgrove.rollout.vllm.verify import WeightSyncCheck


def test_updates_below_the_noise_add_up_until_a_stale_server_is_detected():
    check = WeightSyncCheck(0.05, 0.3)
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


def test_the_log_names_a_server_without_its_password(caplog):
    async def connect(url):
        server = VllmServer(url, None, 1, None, on_gpu=False, sleep_mode=False)
        await server.connect(0.1)
        await server.close()

    with closed_port() as port, caplog.at_level(logging.INFO, "rollgrove"):
        asyncio.run(connect(f"http://user:hunter2@127.0.0.1:{port}"))
    assert f"127.0.0.1:{port} is still not available" in caplog.text and "hunter2" not in caplog.text
