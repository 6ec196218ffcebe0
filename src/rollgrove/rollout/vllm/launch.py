"""Starting vLLM servers on this machine, and checking beforehand all that can be checked."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import torch

from rollgrove.config.schema import VllmConfig
from rollgrove.errors import InputError
from rollgrove.rollout.vllm.client import client_options
from rollgrove.utils.supervisor import LOOPBACK_INTERFACE, ManagedProcess
from rollgrove.utils.text import error_summary, excerpt

_ENVIRONMENT = {
    # Without these three, vLLM opens a socket toward a public address, and reports its usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "HF_HUB_OFFLINE": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # the routes that pause, sleep and reload
}
_CPU_DEFAULTS = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_OUR_FLAGS = {
    **dict.fromkeys(("--host", "--port", "--uds"), "vllm.urls"),
    **dict.fromkeys(("--tensor-parallel-size", "-tp"), "vllm.tensor_parallel"),
    **dict.fromkeys(("--logprobs-mode", "--generation-config"), "the keys of rollout"),
    "--model": "model.path",
    "--seed": "seed",
    "--dtype": "model.precision",
    # On the command line, the server would write them to its log.
    "--api-key": "the variable VLLM_API_KEY",
    "--hf-token": "the variable HF_TOKEN",
}


@dataclass(frozen=True)
class Launcher:
    config: VllmConfig
    dtype: torch.dtype
    context: int
    gpus: Sequence[Sequence[str]] | None
    """For each server, its CUDA_VISIBLE_DEVICES. None on the CPU."""
    memory_share: float | None
    """Of a GPU that it shares with the learner."""
    logs: Path
    adapters: tuple[int, int] | None = None
    """Under LoRA, their rank and how many are live at once."""
    trust_remote_code: bool = False

    def launch(self, index: int, model: Path, seed: int) -> tuple[str, ManagedProcess]:
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        python = find_python(self.config)
        flags = {
            "model": model,
            "host": "127.0.0.1",
            "port": port,
            "dtype": str(self.dtype).removeprefix("torch."),
            "max-model-len": self.context,
            "seed": (1000 * seed + index) % 2**31,
            "tensor-parallel-size": self.config.tensor_parallel,
            "logprobs-mode": "processed_logprobs",
            "generation-config": "vllm",
            "scheduling-policy": "priority",
            **({"gpu-memory-utilization": f"{self.memory_share:.2f}"} if self.memory_share else {}),
        }
        if self.adapters:
            rank = next((rank for rank in _LORA_RANKS if rank >= self.adapters[0]), self.adapters[0])
            flags |= {"max-lora-rank": rank, "max-loras": self.adapters[1]}
        command = [python, "-m", "vllm.entrypoints.openai.api_server", *(f"--{k}={v}" for k, v in flags.items())]
        command += ["--enable-lora"] * bool(self.adapters) + ["--trust-remote-code"] * self.trust_remote_code
        command += ["--enable-sleep-mode"] * bool(self.memory_share) + list(self.config.args)
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus[index] if self.gpus else ())}
        path = {"PATH": os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])}
        defaults = {} if self.gpus else _CPU_DEFAULTS | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        updates = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.adapters else {}
        env = defaults | os.environ | updates | _ENVIRONMENT | devices | path
        return f"http://127.0.0.1:{port}", ManagedProcess(command, env, self.logs / f"vllm-{index}.log")


def find_python(config: VllmConfig) -> str:
    given = Path(config.python or sys.executable).expanduser()
    if not (found := shutil.which(given / "bin" / "python" if given.is_dir() else given)):
        raise InputError(f"vllm.python is {config.python}, which is neither an interpreter nor a virtual environment.")
    return str(Path(found).absolute())


def check_vllm(config: VllmConfig, context: int, *, lora: bool) -> None:
    for flag in (argument.partition("=")[0].partition(" ")[0].replace("_", "-") for argument in config.args):
        if flag in _OUR_FLAGS:
            raise InputError(f"vllm.args has {flag}, which is set in another way. Use {_OUR_FLAGS[flag]}.")
    for url in config.urls:
        _check_server(url, context, lora)
    if config.urls:
        return
    python, finds = find_python(config), "import importlib.util as u, sys; sys.exit(not u.find_spec('vllm'))"
    if subprocess.run([python, "-c", finds], capture_output=True, timeout=60, check=False).returncode:
        raise InputError(
            f"rollout.engine is vllm, but {python} has no vLLM. Install it in an environment of its own, since it "
            "pins torch, and set vllm.python to that. Or set vllm.urls."
        )


def _check_server(url: str, context: int, lora: bool) -> None:
    try:
        with httpx.Client(**client_options(url), timeout=10) as http:
            limit = http.get("/v1/models").raise_for_status().json()["data"][0].get("max_model_len") or context
            controllable = http.get("/is_paused").is_success
            takes_adapters = not lora or http.get("/v1/load_lora_adapter").status_code != 404
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"vllm.urls has {excerpt(url)}, where no vLLM server answers ({error_summary(error)}). Start it first. If it "
            "has an API key, put that in VLLM_API_KEY."
        ) from None
    if not controllable:
        raise InputError(f"vllm.urls has {url}, which takes no new weights. Start it with VLLM_SERVER_DEV_MODE=1.")
    if not takes_adapters:
        raise InputError(
            f"vllm.urls has {url}, which takes no adapters. Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
            "--enable-lora and a large enough --max-lora-rank."
        )
    if limit < context:
        raise InputError(
            f"vllm.urls has {url}, which takes {limit:,} tokens, but a prompt and its reply can reach {context:,}. "
            "Start it with a larger --max-model-len, or lower rollout.max_new_tokens."
        )
