"""Scripts that train a vision-language model with TRL."""

import peft
import pytest
import torch
from datasets import Dataset
from support.vision_models import IDS, noise_image, save_tiny_vlm, tiny_vlm
from transformers import AutoProcessor
from trl.data_utils import prepare_multimodal_messages

from rollgrove import InputError
from rollgrove.compat.trl import GRPOConfig, GRPOTrainer
from rollgrove.compat.trl.images import prompt_for_rewards

SMALL = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 3, "max_steps": 1}
SMALL |= {"learning_rate": 1e-3, "use_cpu": True, "bf16": False}
PICTURES = [noise_image(seed).open() for seed in range(2)]
QUESTION = [{"role": "system", "content": "Look."}, {"role": "user", "content": "Count."}]


def by_position(completions, **_):
    return list(range(len(completions)))


def changed_parts(model):
    initial = tiny_vlm().state_dict()
    changed = [name for name, weight in model.state_dict().items() if not torch.equal(weight, initial[name])]
    return {name.split(".")[1] for name in changed if name.startswith("model.")}


def test_a_column_of_images_with_the_scripts_processor(project):
    calls = []

    def reward(prompts, image, completions, **_):
        calls.append((prompts[0], image[0]))
        return by_position(completions)

    folder = str(save_tiny_vlm(project.path / "vlm"))
    processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False)
    data = Dataset.from_list([{"prompt": QUESTION, "image": picture} for picture in PICTURES])
    trainer = GRPOTrainer(folder, reward, GRPOConfig("out", **SMALL), data, processing_class=processor)
    trainer.train()

    assert changed_parts(trainer.model) == {"vision_model", "connector", "text_model"}
    assert [
        sample["prompt_tokens"].count(IDS["<image>"])
        for sample in project.samples(trainer.run.path.relative_to(project.path))
    ] == [4] * 4
    assert sorted(image.tobytes() for _, image in calls) == sorted(picture.tobytes() for picture in PICTURES)
    assert all(prompt == prepare_multimodal_messages(QUESTION, [image]) for prompt, image in calls)

    calls.clear()
    assert {"eval_a_reward", "eval_b_reward"} <= trainer.evaluate({"a": data, "b": data.select([1])}).keys()
    assert len(calls) == 3


def test_typed_parts_and_a_tower_that_the_script_has_frozen(project):
    model = tiny_vlm()
    model.name_or_path = str(save_tiny_vlm(project.path / "vlm"))
    model.model.vision_model.requires_grad_(False)
    contents = [[{"type": "text", "text": "Count."}, {"type": "image", "image": picture}] for picture in PICTURES]
    rows = [{"prompt": [{"role": "user", "content": content}]} for content in contents]
    GRPOTrainer(model, by_position, GRPOConfig("out", **SMALL), rows).train()
    assert changed_parts(model) == {"connector", "text_model"}

    with pytest.raises(InputError, match="conversational prompts"):
        GRPOTrainer(model, by_position, GRPOConfig("text", **SMALL), [{"prompt": "Count.", "image": PICTURES[0]}])


def test_a_peft_model_trains_its_adapter_on_the_tower(project):
    base = tiny_vlm()
    base.name_or_path = str(save_tiny_vlm(project.path / "vlm"))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"]))
    rows = [{"prompt": QUESTION, "image": picture} for picture in PICTURES]
    GRPOTrainer(model, by_position, GRPOConfig("out", **SMALL), rows).train()
    trained = [name for name, weight in model.named_parameters() if "lora_B" in name and weight.any()]
    assert {name.split(".")[3] for name in trained} == {"vision_model", "text_model"}


def test_rewards_get_the_images_in_the_places_that_trl_gives_them():
    places = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "or"}, {"type": "image"}]}]
    for prompt, images in ((places, PICTURES), (QUESTION, PICTURES), (QUESTION, [])):
        assert prompt_for_rewards(prompt, {"images": images}) == prepare_multimodal_messages(prompt, images)
