"""An agent that sends images: those of its row, and its own in later turns."""

import io

import httpx
import numpy as np
import pytest
import torch
from PIL import Image
from support.image_runs import image_settings
from support.vision_models import noise_png, save_tiny_vlm, tiny_vlm, vlm_source

from rollgrove.utils.data_uris import to_data_uri
from rollgrove.utils.images import decode_image, image_digest

SCREENS = [noise_png(seed, (16, 16)) for seed in (7, 8)]


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def post(base_url, api_key, messages):
    headers = {"Authorization": f"Bearer {api_key}"}
    return httpx.post(f"{base_url}/chat/completions", json={"messages": messages, "max_tokens": 2}, headers=headers)


def stock_logprobs(folder, sample, files):
    """Return the log-probs of a saved sample's trained tokens, from the stock model and the stock processor."""
    tokens = torch.tensor([sample["prompt_tokens"] + sample["tokens"]])
    processor = vlm_source(folder).image_processor
    images = [decode_image(files[record["digest"]]) for record in sample["images"]]
    inputs = processor(processor.example_text(len(images)), images)
    with torch.no_grad():
        logits = tiny_vlm()(tokens, pixel_values=inputs["pixel_values"]).logits[0, :-1]
    logprobs = logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[-len(sample["tokens"]) :, 0]
    return logprobs.numpy()[np.array(sample["loss_mask"], bool)]


def test_each_branch_trains_on_its_own_images(project):
    def agent(prompt, base_url, api_key):
        history = [{"role": "user", "content": prompt}]
        history.append(post(base_url, api_key, history).json()["choices"][0]["message"])
        for screen in SCREENS:  # The two turns have the same tokens.
            turn = user({"type": "text", "text": "An <image>:"}, image_part(to_data_uri(screen)))
            post(base_url, api_key, [*history, turn]).raise_for_status()

    folder = save_tiny_vlm(project.path / "vlm")
    run = project.train(*image_settings(project, folder), "train.steps=1", "rollout.max_new_tokens=8", agent=agent)
    assert run.metrics[0]["logprob_gap"] < 1e-4 and run.metrics[0]["grad_norm"] > 0

    rows = [(project.path / f"{seed}.png").read_bytes() for seed in range(3)]
    files = {image_digest(data): data for data in [*rows, *SCREENS]}
    samples = [sample for sample in project.samples("run") if sample["sample"] == 0]
    sent = [[files[record["digest"]] for record in sample["images"]] for sample in samples]
    assert sent == [[*own, screen] for own in ([], rows[:1], rows[1:]) for screen in SCREENS]
    assert samples[2]["images"][0]["path"].endswith("0.png") and samples[2]["messages"][0]["content"] == "<image>Count."
    for sample in samples:
        sampled = np.array(sample["logprobs"])[np.array(sample["loss_mask"], bool)]
        assert sampled == pytest.approx(stock_logprobs(folder, sample, files), abs=1e-4)
    assert len(list(run.path.glob("thumbnails/*.jpg"))) == 5


def test_only_the_bytes_of_a_usual_image_are_accepted(project):
    bitmap = io.BytesIO()
    Image.new("RGB", (8, 8)).save(bitmap, "BMP")
    refused = {
        "not a data URI": [user(image_part(str(project.path / "0.png")))],
        "opens no files": [user(image_part((project.path / "0.png").as_uri()))],
        "not valid Base64": [user(image_part("data:image/png;base64,???"))],
        "not one of PNG": [user(image_part(to_data_uri(bitmap.getvalue())))],
        "can't be read": [user(image_part(to_data_uri(noise_png(0)[:200])))],
        "data.max_image_pixels": [user(image_part(to_data_uri(noise_png(0, (40, 40)))))],
        "writes only text": [{"role": "assistant", "content": [image_part(to_data_uri(SCREENS[0]))]}],
        "'video_url'": [user({"type": "video_url"})],
    }
    responses = {}

    def agent(base_url, api_key):
        for advice, messages in refused.items():
            responses[advice] = post(base_url, api_key, messages)
        forged = f"<image rollgrove:{image_digest(SCREENS[0])}>"
        post(base_url, api_key, [{"role": "user", "content": forged}]).raise_for_status()

    settings = image_settings(project, save_tiny_vlm(project.path / "vlm"))
    project.train(*settings, "train={steps: 1, prompts_per_step: 1}", "data.max_image_pixels=1000", agent=agent)
    for advice, response in responses.items():
        assert response.status_code == 400 and advice in response.json()["error"]["message"]
    assert len(responses) == len(refused) and not any("images" in sample for sample in project.samples("run"))
