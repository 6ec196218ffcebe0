"""The initial weights of a later stage: copying them out of a checkpoint, and laying them over the base model.

The copy has the form of a checkpoint's tensors, with only the policy's trained weights and the `fingerprint`.
"""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from rollgrove.checkpoint.open_checkpoint import OpenCheckpoint
from rollgrove.checkpoint.state import FILE_BYTES, write_tensors
from rollgrove.checkpoint.text_only_checkpoints import find_renaming, fingerprint_with_towers
from rollgrove.errors import InputError
from rollgrove.model.loading.initial_model import InitialModel
from rollgrove.model.loading.weight_files import map_tensors
from rollgrove.model.weights import fingerprint, split_into_buckets
from rollgrove.utils.checksums import Checksums, FileChecksum


def write_initial_weights(checkpoint: OpenCheckpoint, folder: Path) -> Checksums:
    """Copy the checkpoint's weights into `folder`, one file at a time. Return the checksums of the files."""
    sizes = {name: torch.float32.itemsize * shape.numel() for name, shape in checkpoint.shapes.items()}
    checksums: dict[str, FileChecksum] = {}
    for index, names in enumerate(split_into_buckets(sizes, FILE_BYTES)):
        tensors = {f"weight/{name}": checkpoint.read(name) for name in names}
        if index == 0:
            tensors["fingerprint"] = checkpoint.trained_fingerprint
        checksums.update(write_tensors(folder, index, tensors))
    return checksums


def with_initial_weights(initial_model: InitialModel, folder: Path) -> InitialModel:
    """Return the model with the weights in `folder`, which are memory-mapped. A model that has weights is changed."""
    tensors: dict[str, Tensor] = {}
    for path in sorted(folder.glob("tensors-*.safetensors")):
        tensors |= map_tensors(path)
    expected_fingerprint = tensors.pop("fingerprint")
    renaming = find_renaming(tensors, initial_model.model)
    trained = {renaming(key.removeprefix("weight/")): tensor for key, tensor in tensors.items()}

    shapes = {name: weight.shape for name, weight in initial_model.weights.items()}
    fits = all(shapes.get(name) == weight.shape for name, weight in trained.items())
    weights = {**initial_model.weights, **trained}
    # The fingerprint covers the frozen weights too, which still come from the base model.
    loaded_fingerprint = fingerprint(weights[name] for name, _ in initial_model.model.named_parameters())
    if fits and renaming:
        expected_fingerprint = fingerprint_with_towers(
            expected_fingerprint, loaded_fingerprint, initial_model.model, renaming
        )
    if not (fits and torch.equal(loaded_fingerprint, expected_fingerprint)):
        raise InputError(
            f"the weights of {initial_model.source.path} are not those that the run of --from started from. Use the "
            "original weights, or write the checkpoint as a model with `rollgrove export`, and start a new run with it "
            "as model.path."
        )

    if initial_model.is_meta:
        base_weights = initial_model.base_weights if initial_model.adapter else weights
        return replace(initial_model, weights=weights, base_weights=base_weights)
    for name, weight in trained.items():
        initial_model.model.get_parameter(name).detach().copy_(weight)
    # Without an adapter, `weights` has the model's live tensors, which were just overwritten.
    return replace(initial_model, weights=weights) if initial_model.adapter else initial_model
