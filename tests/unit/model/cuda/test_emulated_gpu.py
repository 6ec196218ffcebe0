import emulated_gpu
import pytest
import torch

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(not emulated_gpu.active, reason="it tests the emulation")
@pytest.mark.parametrize(
    "step", [lambda x: x[x > 1], lambda x: x * x.sum().item(), lambda x: x + torch.ones(3).cuda(), lambda x: x.cpu()]
)
def test_the_emulated_gpu_refuses_to_capture_what_a_real_one_refuses(step):
    values = torch.ones(3).cuda()
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        step(values)
