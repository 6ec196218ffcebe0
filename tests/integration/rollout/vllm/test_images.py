"""Images and wrappers with vLLM, against the fake server, which runs the stock model and its own processor."""

import pytest
from support.fake_vllm import IMAGE_ROUTE, FakeVllm
from support.image_runs import image_settings
from support.vision_models import save_tiny_vlm

from rollgrove import InputError, RunError

ONE_TILE = {"do_image_splitting": False}


def train(project, server, *settings):
    return project.train(*image_settings(project, "vlm"), "rollout.engine=vllm", f"vllm.urls={server.url}", *settings)


@pytest.fixture
def smolvlm(project):
    return save_tiny_vlm(project.path / "vlm")


@pytest.mark.parametrize("family", ["smolvlm", "qwen2.5-vl"])
def test_the_server_samples_from_the_learners_tokens_and_pixels(project, family):
    with FakeVllm(save_tiny_vlm(project.path / "vlm", family), processor_kwargs={}) as server:
        run = train(project, server, "model.train_vision=true")
    assert all(record["logprob_gap"] < 1e-4 and record["grad_norm"] > 0 for record in run.metrics)
    bodies = [body for route, body in server.calls if route == IMAGE_ROUTE and body]
    groups = [body for body in bodies if "seed" in body["sampling_params"]]
    assert sorted(len(body["content_parts"]) for body in groups) == [1, 1, 2, 2]  # one request for each group
    assert len(server.generation_requests()) == 2  # the row without images


def test_a_server_that_would_see_other_images_is_refused(project, smolvlm):
    with FakeVllm(smolvlm) as server, pytest.raises(InputError, match="--enable-scale-out"):
        train(project, server)
    with (
        FakeVllm(smolvlm, processor_kwargs={}) as server,
        pytest.raises(RunError, match=r"24×16.*--mm-processor-kwargs"),
    ):
        train(project, server, f"model.processor_kwargs={ONE_TILE}")
    # The tokens are the same, and only the pixels differ.
    server = FakeVllm(smolvlm, processor_kwargs={"do_rescale": False})
    with server, pytest.raises(RunError, match="weight sync after step 0 failed"):
        train(project, server, "output=other")


def test_a_layer_whose_adapter_the_server_skips_is_named_before_the_first_step(project, smolvlm):
    lora = "model.lora={rank: 2, targets: [q_proj, up_proj]}"
    with FakeVllm(smolvlm, processor_kwargs={}) as server:
        assert train(project, server, lora, "train.prompts_per_step=2").metrics[-1]["logprob_gap"] < 1e-4
        server.skipped_lora_layers = ["up_proj"]
        with pytest.raises(RunError, match=r"ignores its weights for model.text_model.layers.\*.mlp.up_proj, so"):
            train(project, server, lora, "output=skipped")
    assert not project.samples("skipped")
