"""Launching vLLM servers on this machine, and checking the vLLM settings before a run starts."""

import json
import logging
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import torch

from rollgrove.config.cluster import VllmConfig
from rollgrove.errors import InputError
from rollgrove.rollout.vllm.connection import client_options
from rollgrove.rollout.vllm.images import IMAGE_ROUTE
from rollgrove.utils.supervisor import LOOPBACK_INTERFACE, ManagedProcess
from rollgrove.utils.text import error_summary, excerpt

logger = logging.getLogger(__name__)

_REQUIRED_ENVIRONMENT = {
    # Without these three, vLLM opens a socket toward a public address, and reports its usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "HF_HUB_OFFLINE": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # enables the routes that pause, sleep and reload weights
}
_CPU_DEFAULT_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
# The values that vLLM accepts for --max-lora-rank.
_SUPPORTED_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_ROUTE_IS_OFF = (httpx.codes.FORBIDDEN, httpx.codes.NOT_FOUND)
# The flags that vllm.args must not contain, each with what the user should set instead.
_RESERVED_FLAGS = {
    "--host": "vllm.urls",
    "--port": "vllm.urls",
    "--uds": "vllm.urls",
    "--tensor-parallel-size": "vllm.tensor_parallel",
    "-tp": "vllm.tensor_parallel",
    "--logprobs-mode": "the settings in the rollout section",
    "--generation-config": "the settings in the rollout section",
    "--model": "model.path",
    "--seed": "seed",
    "--dtype": "model.precision",
    "--mm-processor-kwargs": "model.processor_kwargs",
    # The server writes its command line to its log, so secrets must not be there.
    "--api-key": "the environment variable VLLM_API_KEY",
    "--hf-token": "the environment variable HF_TOKEN",
}


@dataclass(frozen=True)
class VllmLauncher:
    """The settings from which the command and the environment of each vLLM server are built."""

    config: VllmConfig
    dtype: torch.dtype
    max_model_len: int
    gpus: Sequence[Sequence[str]] | None
    """The CUDA_VISIBLE_DEVICES of each server, or None on the CPU."""
    gpu_memory_utilization: float | None
    """The fraction of GPU memory that a colocated server may use. None if it doesn't share the learner's GPU."""
    log_folder: Path
    lora_limits: tuple[int, int] | None = None
    """The largest LoRA rank, and the number of adapters that can be in use at once. None without LoRA."""
    trust_remote_code: bool = False
    has_vision_tower: bool = False
    processor_kwargs: Mapping[str, Any] | None = None
    """The settings of the model's processor for images. None in a run without images."""

    @property
    def sleep_mode(self) -> bool:
        """Whether the servers share the learner's GPUs, and so must sleep while it trains."""
        return bool(self.gpu_memory_utilization)

    def launch(self, index: int, model: Path, seed: int) -> tuple[str, ManagedProcess]:
        """Start server `index` on a free loopback port. Return its URL and process, without waiting until it is up."""
        port = _find_free_port()
        python = find_python(self.config)
        server_seed = (1000 * seed + index) % 2**31
        command = [python, "-m", "vllm.entrypoints.openai.api_server", *self._flags(model, port, server_seed)]
        url = f"http://127.0.0.1:{port}"
        log = self.log_folder / f"vllm-{index}.log"

        logger.info("launching vLLM server %s at %s, with its log in %s", index, url, log)
        return url, ManagedProcess(command, self._environment(index, python), log)

    def _flags(self, model: Path, port: int, seed: int) -> list[str]:
        flags = [
            f"--model={model}",
            "--host=127.0.0.1",
            f"--port={port}",
            f"--dtype={str(self.dtype).removeprefix('torch.')}",
            f"--max-model-len={self.max_model_len}",
            f"--seed={seed}",
            f"--tensor-parallel-size={self.config.tensor_parallel}",
            "--logprobs-mode=processed_logprobs",
            "--generation-config=vllm",
            "--scheduling-policy=priority",
        ]
        if self.sleep_mode:
            flags += [f"--gpu-memory-utilization={self.gpu_memory_utilization:.2f}", "--enable-sleep-mode"]
        if self.lora_limits:
            rank, max_loras = self.lora_limits
            max_rank = next((supported for supported in _SUPPORTED_LORA_RANKS if supported >= rank), rank)
            flags += [f"--max-lora-rank={max_rank}", f"--max-loras={max_loras}", "--enable-lora"]
        if self.trust_remote_code:
            flags.append("--trust-remote-code")
        return [*flags, *self._image_flags(), *self.config.args]

    def _image_flags(self) -> list[str]:
        if self.processor_kwargs is None:  # vLLM then neither loads the towers nor keeps memory for their outputs.
            return ["--language-model-only"] if self.has_vision_tower else []
        return [
            "--enable-scale-out",  # enables IMAGE_ROUTE
            f"--mm-processor-kwargs={json.dumps(dict(self.processor_kwargs))}",
            # On the device, vLLM would normalize only as the processor's file says, without its defaults or our kwargs.
            "--no-mm-device-do-normalize",
            f"--limit-mm-per-prompt={json.dumps({'video': 0, 'audio': 0})}",
        ]

    def _environment(self, index: int, python: str) -> dict[str, str]:
        """Return this process's environment, with the variables that server `index` needs."""
        env: dict[str, str] = {}
        if not self.gpus:  # the user's environment overrides these defaults
            env |= _CPU_DEFAULT_ENVIRONMENT
            env["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        env |= os.environ
        env |= _REQUIRED_ENVIRONMENT
        if self.lora_limits:
            env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        env["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus[index]) if self.gpus else ""
        env["PATH"] = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
        return env


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def find_python(config: VllmConfig) -> str:
    """Return the absolute path of the interpreter that runs vLLM. `vllm.python` may also name a virtual environment."""
    path = Path(config.python or sys.executable).expanduser()
    if path.is_dir():
        path = path / "bin" / "python"
    executable = shutil.which(path)
    if not executable:
        raise InputError(f"vllm.python is {config.python}, which is neither an interpreter nor a virtual environment.")
    return str(Path(executable).absolute())


def check_vllm(config: VllmConfig, context: int, *, lora: bool, images: bool = False) -> None:
    """Raise `InputError` if the run can't use vLLM as configured. `context` is its longest sequence, in tokens."""
    check_extra_flags(config.args)
    if config.urls:
        for url in config.urls:
            _check_running_server(url, context, lora, images)
    else:
        _check_installation(find_python(config))


def check_extra_flags(arguments: Sequence[str]) -> None:
    for argument in arguments:
        # vLLM also accepts underscores in a flag's name, and --flag.key for one entry of a JSON value.
        flag = argument.partition("=")[0].partition(" ")[0].partition(".")[0].replace("_", "-")
        if flag in _RESERVED_FLAGS:
            raise InputError(f"vllm.args has {flag}, which is set in another way. Use {_RESERVED_FLAGS[flag]}.")


def _check_installation(python: str) -> None:
    script = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    result = subprocess.run([python, "-c", script], capture_output=True, timeout=60, check=False)
    if result.returncode:
        raise InputError(
            f"rollout.engine is vllm, but {python} has no vLLM. Install vLLM in a separate environment, since it "
            "pins torch, and set vllm.python to that environment. Or set vllm.urls to use servers that are running."
        )


def _check_running_server(url: str, longest_sequence: int, lora: bool, images: bool) -> None:
    try:
        with httpx.Client(**client_options(url), timeout=10) as http:
            model = http.get("/v1/models").raise_for_status().json()["data"][0]
            max_model_len = model.get("max_model_len") or longest_sequence
            is_in_dev_mode = http.get("/is_paused").is_success
            lacks_lora_route = lora and http.get("/v1/load_lora_adapter").status_code == httpx.codes.NOT_FOUND
            lacks_image_route = images and http.post(IMAGE_ROUTE, json={}).status_code in _ROUTE_IS_OFF
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"vllm.urls has {excerpt(url)}, where no vLLM server answers ({error_summary(error)}). Start it first. "
            "If it has an API key, put that in VLLM_API_KEY."
        ) from None

    if not is_in_dev_mode:
        raise InputError(
            f"vllm.urls has {url}, but that server does not accept weight updates. Start it with "
            "VLLM_SERVER_DEV_MODE=1."
        )
    if lacks_lora_route:
        raise InputError(
            f"vllm.urls has {url}, but that server does not accept LoRA adapters. Start it with "
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a large enough --max-lora-rank."
        )
    if lacks_image_route:
        raise InputError(
            f"vllm.urls has {url}, but that server does not accept token ids with images. Start it with "
            "--enable-scale-out. If the model is to see no images, set data.image_column=false instead."
        )
    if max_model_len < longest_sequence:
        raise InputError(
            f"vllm.urls has {url}, but that server accepts at most {max_model_len:,} tokens, and a prompt with its "
            f"completion can have {longest_sequence:,}. Start it with a larger --max-model-len, or lower "
            "rollout.max_new_tokens."
        )
