"""The data and the settings of a small run with images."""

from PIL import Image

from support.vision_models import noise_png

REWARD = "def by_position(completions):\n    return list(range(len(completions)))\n"


def image_settings(project, model_folder):
    """Write three rows, and return the overrides of a run in which each step has all of them.

    The rows have the same words. One has a transparent image, one has two images of other sizes, and one has none.
    """
    for seed, size in enumerate([(24, 16), (16, 32), (20, 20)]):
        (project.path / f"{seed}.png").write_bytes(noise_png(seed, size))
    transparent = Image.open(project.path / "0.png").convert("RGBA")
    transparent.putalpha(60)
    transparent.save(project.path / "0.png")
    rows = [{"prompt": "Count.", "images": images} for images in ([], ["0.png"], ["1.png", "2.png"])]
    project.write_rows("pictures.jsonl", rows)
    (project.path / "positions.py").write_text(REWARD)
    return [
        f"model.path={model_folder}",
        "data={train: pictures.jsonl, eval: null, shuffle: false}",
        "reward.functions=positions.py:by_position",
        "rollout={samples_per_prompt: 2, max_new_tokens: 3}",
        "train={steps: 2, prompts_per_step: 3, lr: 0.001}",
    ]
