"""`resume_from_checkpoint` skips a damaged `checkpoint-N` folder."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from support.damage import file_contents, names_in, write_zeros

from rollgrove import InputError
from rollgrove.compat.trl import GRPOConfig, GRPOTrainer
from rollgrove.compat.trl.checkpoints import open_output_dir


def digits(completions, **_):
    return [sum(map(str.isdigit, completion)) for completion in completions]


def train(model_folder, output, steps, lora, resume=None):
    args = GRPOConfig(
        output,
        use_cpu=True,
        max_steps=steps,
        save_steps=1,
        save_total_limit=2,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=6,
    )
    rows = [{"prompt": f"{number}+1="} for number in range(6)]
    peft_config = LoraConfig(r=2, target_modules="all-linear") if lora else None
    trainer = GRPOTrainer(str(model_folder), digits, args, rows, peft_config=peft_config)
    trainer.train(resume_from_checkpoint=resume)
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])


@pytest.mark.parametrize("lora", [False, True])
def test_damage_to_any_file_resumes_from_the_checkpoint_before(project, model_folder, capsys, lora):
    unbroken = train(model_folder, "unbroken", 4, lora)
    train(model_folder, "out", 2, lora)
    names = list(file_contents(Path("out/checkpoint-2")))
    for name in names:
        for damage in (write_zeros, Path.unlink):
            subprocess.run(["cp", "-a", "out", "copy"], check=True)  # unlike copytree, this keeps hard links
            damage(Path("copy/checkpoint-2") / name)
            assert open_output_dir(Path("copy"), True)[1].global_step == 1, (name, damage)
            shutil.rmtree("copy")

    write_zeros(next(Path("out/checkpoint-2").rglob("tensors-*")))
    damaged = file_contents(Path("out/checkpoint-2"))
    capsys.readouterr()
    assert train(model_folder, "out", 4, lora, resume="out/checkpoint-2").equal(unbroken)
    assert "checkpoint-2 is damaged" in capsys.readouterr().err
    assert file_contents(Path("out/damaged-checkpoint-2")) == damaged

    # The model's own files are not needed to resume, so they decide only if there is a choice.
    for step in (3, 4):
        write_zeros(Path(f"out/checkpoint-{step}/tokenizer.json"))
    assert open_output_dir(Path("out"), True)[1].global_step == 4
    for step in (3, 4):
        write_zeros(Path(f"out/checkpoint-{step}/trainer_state.json"))
    before = names_in("out")
    with pytest.raises(InputError, match=r"no intact checkpoint.*leave out resume_from_checkpoint"):
        open_output_dir(Path("out"), True)
    assert names_in("out") == before
