"""Uploading a TRL script's model to the Hugging Face hub."""

import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.errors import InputError
from rollgrove.utils.text import error_summary

logger = logging.getLogger(__name__)


class HubRepository:
    """The repository that the arguments name. The constructor creates it, unless it exists."""

    def __init__(self, args: GRPOConfig, output_dir: Path, token: str | None, private: bool | None) -> None:
        self._api = HfApi(token=token or args.hub_token)
        self._output_dir = output_dir
        name = args.hub_model_id or output_dir.name
        if private is None:
            private = args.hub_private_repo
        try:
            self.repo_id = self._api.create_repo(name, private=private, exist_ok=True).repo_id
        except Exception as error:  # huggingface_hub raises many exception types
            raise InputError(
                f"the hub repository {name} can't be used ({error_summary(error)}). Check hub_model_id, and set "
                "hub_token or run `hf auth login`."
            ) from error

    def upload(self, save_model: Callable[[Path], None], commit_message: str | None, revision: str | None) -> Any:
        """Upload the files that `save_model` writes into a folder, and return the commit."""
        # The system's temporary folder is often too small for a model.
        self._output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".upload-", dir=self._output_dir) as folder:
            save_model(Path(folder))
            logger.info("uploading the model to the hub repository %s", self.repo_id)
            started = time.monotonic()
            commit = self._api.upload_folder(
                repo_id=self.repo_id, folder_path=folder, commit_message=commit_message, revision=revision
            )
        logger.info("uploaded the model to %s in %.1f s", self.repo_id, time.monotonic() - started)
        return commit
