"""Measure the time and the peak memory of `rollgrove export` on a random model with a billion parameters.

Training such a model would take long, so the script trains a tiny model for one step, and then replaces that run's
model and checkpoint by large ones. The checkpoint has no optimizer state, which an export reads only to verify it.
The script needs about 15 GB of free disk space and 8 GB of memory.
"""

import argparse
import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peak_memory import peak_resident_bytes

LIMIT_GB = 1.5
COMMON = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
MODELS = {
    # The shape of Llama 3.2 1B. Its embeddings alone have 1.05 GB in fp32.
    "dense": ("llama", COMMON | {"vocab_size": 128256, "intermediate_size": 8192, "num_hidden_layers": 16}),
    "moe": ("mixtral", COMMON | {"vocab_size": 32000, "intermediate_size": 1024, "num_hidden_layers": 16}),
}
TINY = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
# The model, the run's `model.lora`, and the options of each export.
CASES = {
    "full": ("dense", None, [["--dtype", "bf16"], ["--dtype", "fp32", "--max-shard-size", "50GB"]]),
    "lora": ("dense", {"rank": 16}, [["--dtype", "bf16"], ["--dtype", "fp32"], ["--adapter"]]),
    "qlora": ("dense", {"rank": 16, "quantize": True}, [["--dtype", "bf16"]]),
    "moe-lora": ("moe", {"rank": 16}, [["--dtype", "bf16"]]),
}


def save_random_model(folder: Path, model_type: str, settings: dict) -> None:
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    config = AutoConfig.for_model(model_type, **settings, bos_token_id=None, eos_token_id=0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    values = (0.02 * torch.randn(2**20 + 1)).bfloat16()  # drawing every value would take most of the script's time
    for weight in model.parameters():
        for part in weight.detach().view(-1).split(len(values)):
            part.copy_(values[: len(part)])
    model.save_pretrained(folder)
    vocabulary = Tokenizer(models.BPE({token: index for index, token in enumerate(["<eos>", *"0123456"])}, []))
    PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="<eos>").save_pretrained(folder)


def write_runs(folder: Path, case: str) -> None:
    """Write the model `base` and the run `run`."""
    import torch

    import rollgrove
    from rollgrove.checkpoint.state import FILE_BYTES, write_tensors
    from rollgrove.model.loading.find import find_model
    from rollgrove.model.loading.meta_model import to_meta_model
    from rollgrove.model.lora import base_weight_name, find_adapter, frozen_linear_layers, with_lora_layers
    from rollgrove.model.weights import fingerprint, split_into_buckets
    from rollgrove.runs.checkpoints import write_state
    from rollgrove.runs.folder import RunFolder

    model_name, lora, _ = CASES[case]
    model_type, settings = MODELS[model_name]
    save_random_model(folder / "base", model_type, settings | TINY)
    config = {
        "output": str(folder / "run"),
        "model": {"path": str(folder / "base"), "device": "cpu", "lora": lora},
        "reward": {"workers": 0},
        "rollout": {"max_new_tokens": 4},
        "train": {"steps": 1},
    }
    with contextlib.redirect_stdout(sys.stderr):
        run = rollgrove.train(config, data=[{"prompt": "12"}], reward=lambda completion: len(completion))

    checkpoint = RunFolder(run.path).latest_checkpoint()
    for path in (checkpoint.path, folder / "base", *(run.path / name for name in ("model", "adapter", "tokenizer"))):
        shutil.rmtree(path, ignore_errors=True)
    save_random_model(folder / "base", model_type, settings)
    base = find_model(run.config.model).load_mmap()
    weights = {name: weight.detach() for name, weight in base.named_parameters()}
    trained_names = list(weights)
    if lora:
        adapter = find_adapter(run.config.model.lora, base, "")
        model = with_lora_layers(to_meta_model(base, rebuild=True), adapter.config)
        in_4_bits = {f"{name}.weight" for name in frozen_linear_layers(model)} if lora.get("quantize") else set()
        values = weights | adapter.initial_weights(seed=0)
        names = [name for name, _ in model.named_parameters() if name not in in_4_bits]
        weights = {name: values[base_weight_name(name)] for name in names}
        trained_names = list(adapter.shapes)

    checkpoint.path.mkdir()
    checksums = {}
    fingerprints = {name: fingerprint([weight]) for name, weight in weights.items()}
    origin = torch.cat(list(fingerprints.values()))
    sizes = {name: 4 * weights[name].numel() for name in trained_names}
    for number, names in enumerate(split_into_buckets(sizes, FILE_BYTES)):
        trained = {name: weights[name].float() + 0.01 for name in names}
        fingerprints |= {name: fingerprint([weight]) for name, weight in trained.items()}
        checksums |= write_tensors(checkpoint.path, number, {f"weight/{name}": trained[name] for name in names})
    last_tensors = {"origin": origin, "fingerprint": torch.cat(list(fingerprints.values()))}
    checksums |= write_tensors(checkpoint.path, len(checksums), last_tensors)
    write_state(checkpoint.path, checkpoint, checksums)


def measure(arguments: list[str]) -> tuple[float, float]:
    """Run Python with the arguments. Return its seconds and its peak memory in GB."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output.decode())
    return time.perf_counter() - started, peak_resident_bytes(usage) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    cases = parser.parse_args().cases
    _, start_up = measure(["-c", "import rollgrove.api"])
    rows = []
    for case in cases:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            # A child's peak starts at that of its parent, so this process must never hold the model.
            writer = multiprocessing.get_context("spawn").Process(target=write_runs, args=(folder, case))
            writer.start()
            writer.join()
            if writer.exitcode:
                sys.exit(f"the run of the case {case} could not be written")
            for options in CASES[case][2]:
                out = folder / "out"
                seconds, peak = measure(["-m", "rollgrove", "export", str(folder / "run"), str(out), *options])
                size = sum(path.stat().st_size for path in out.iterdir()) / 1e9
                shutil.rmtree(out)
                rows.append((f"| {case} | `{' '.join(options)}` | {size:.2f} | {seconds:.0f} |", peak - start_up))

    print(f"Start-up, with the imports of torch and transformers, takes {start_up:.2f} GB.\n")
    print("| Run | Options | Written, GB | Seconds | Peak above start-up, GB |\n|---|---|---|---|---|")
    for cells, extra in rows:
        print(f"{cells} {extra:.2f} |")
    if max(extra for _, extra in rows) > LIMIT_GB:
        sys.exit(f"an export took more than {LIMIT_GB} GB")


if __name__ == "__main__":
    main()
