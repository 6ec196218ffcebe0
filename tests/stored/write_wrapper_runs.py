"""Stores runs that one release made from models with a vision tower. What this script has written may never change.

With that release's source on PYTHONPATH, run `python tests/stored/write_wrapper_runs.py wrappers-NAME`. The folder gets
the models `qwen/` (Qwen3.5) and `gemma/` (Gemma 3), each run as the release left it after step 1, and `expected.json`:
the logits of its models after steps 1 and 2. The script uses only public names, and the tests call it too.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import rollgrove
from rollgrove.compat.trl import GRPOConfig, GRPOTrainer

SETTINGS = {
    "model": {"device": "cpu"},
    "data": {"train": "train.jsonl"},
    "reward": {"functions": ["rewards.py:digits"], "workers": 0},
    "rollout": {"samples_per_prompt": 4, "max_new_tokens": 4},
    "train": {"steps": 1, "prompts_per_step": 2, "lr": 1e-2},
}
RUNS = {
    "qwen-ppo": ["model.path=qwen", "algorithm.name=ppo", "critic.lr=1e-2", "algorithm.kl_coef=0.1"],
    "qwen-lora": ["model.path=qwen", "model.lora={rank: 2, merge: false}"],
    "gemma-full": ["model.path=gemma"],
    "gemma-lora": ["model.path=gemma", "model.lora={rank: 2, merge: false}"],
}
TRL_RUNS = ["trl-full", "trl-lora"]
_TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
_QWEN_TEXT = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]},
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 8, "num_position_embeddings": 4}
_GEMMA_VISION = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([[5, 14, 6, 15]])).logits[0, -1]


def count_digits(completions, **_):
    return [float(sum(map(str.isdigit, completion))) for completion in completions]


def trl_trainer(name, steps):
    args = GRPOConfig(
        name,
        max_steps=steps,
        save_steps=1,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=4,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    adapter = peft.LoraConfig(r=2, target_modules="all-linear") if name == "trl-lora" else None
    rows = [json.loads(line) for line in Path("train.jsonl").read_text().splitlines()]
    return GRPOTrainer("qwen", count_digits, args, rows, peft_config=adapter)


def _write_inputs():
    Path("train.jsonl").write_text("".join(json.dumps({"prompt": f"{n}+1="}) + "\n" for n in range(4)))
    Path("rewards.py").write_text("def digits(completion):\n    return sum(map(str.isdigit, completion))\n")
    tokenizer = AutoTokenizer.from_pretrained(Path(__file__).parent / "format-1" / "start")
    text = _TEXT | {"vocab_size": len(tokenizer), "eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
    configs = {
        "qwen": AutoConfig.for_model("qwen3_5", text_config=text | _QWEN_TEXT, vision_config=_VISION | _QWEN_VISION),
        "gemma": AutoConfig.for_model(
            "gemma3",
            text_config=text | {"num_hidden_layers": 1},
            vision_config=_VISION | _GEMMA_VISION,
            mm_tokens_per_image=4,
        ),
    }
    torch.manual_seed(0)
    for name, config in configs.items():
        AutoModelForImageTextToText.from_config(config).save_pretrained(name)
        tokenizer.save_pretrained(name)
        Path(name, "preprocessor_config.json").write_text('{"do_resize": false}\n')


def _trained_model(run):
    if not run.config.model.lora:
        return AutoModelForCausalLM.from_pretrained(run.model_path)
    base = AutoModelForCausalLM.from_pretrained(run.config.model.path)
    return peft.PeftModel.from_pretrained(base, run.adapter_path)


def main(target):
    expected = {}
    with tempfile.TemporaryDirectory(prefix="rollgrove-") as folder, contextlib.chdir(folder):
        _write_inputs()
        for name, overrides in RUNS.items():
            first = logits(_trained_model(rollgrove.train(SETTINGS, [*overrides, f"output={name}"])))
            shutil.copytree(name, f"scratch/{name}")
            second = logits(_trained_model(rollgrove.train(f"scratch/{name}", ["train.steps=2"])))
            expected[name] = [first.tolist(), second.tolist()]
        for name in TRL_RUNS:
            trainer = trl_trainer(name, 1)
            trainer.train()
            shutil.copytree(name, f"scratch/{name}")
            resumed = trl_trainer(name, 2)
            resumed.train(resume_from_checkpoint=True)
            expected[name] = [logits(trainer.model).tolist(), logits(resumed.model).tolist()]
            shutil.rmtree(name)
            shutil.copytree(f"scratch/{name}/checkpoint-1", f"{name}/checkpoint-1")
        Path("expected.json").write_text(json.dumps(expected) + "\n")
        left_out = shutil.ignore_patterns("scratch", "report.html", ".lock", "README.md", "__pycache__")
        shutil.copytree(folder, target, ignore=left_out)


if __name__ == "__main__":
    main(Path(__file__).absolute().parent / sys.argv[1])
