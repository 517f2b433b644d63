"""model.pt: the networks as Python values and tensors, and atomic reading and writing."""

import io
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .config import ResolvedConfig
from .method.generator import FinishedTask, GrowingGenerator, Prior, StandardNormal
from .method.replay import ReplaySet
from .method.task import Networks
from .migration import State, migrate_checkpoint
from .tuned.prior import GaussianMixture

FORMAT_VERSION = 3


def write_atomically(path: Path, content: bytes) -> None:
    """After a kill or a full disk, `path` holds the old content or the new."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_checkpoint(path: Path, state: State) -> None:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT_VERSION, **state}, buffer)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, buffer.getvalue())


def read_checkpoint(path: Path) -> State:
    """The contents of a model file, or of a run's, in the current format. No code in it is run."""
    path = path / "model.pt" if path.is_dir() else path
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch.load does not verify the checksums
                raise zipfile.BadZipFile
            file.seek(0)
            state: State = torch.load(file, map_location="cpu", weights_only=True)
            is_newer = state["format"] > FORMAT_VERSION
        except Exception as error:
            raise ValueError(f"{path} is corrupt, or is not a tmn_ref model") from error
    if is_newer:
        raise ValueError(f"{path} has format {state['format']}: it needs a newer tmn_ref")
    if "networks" not in state:
        raise ValueError(f"{path} is not a tmn_ref model")
    return migrate_checkpoint(state, path)


def copy_to_device(state: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), state)


def get_networks_state(networks: Networks) -> State:
    """Generated images are omitted: G generates the same ones again."""
    classifiers, generator = networks.classifiers, networks.generator
    tasks = [get_task_state(task) for task in generator.tasks]
    return {
        "networks": {name: dict(network.state_dict()) for name, network in classifiers.items()},
        "importance": {name: network.importance for name, network in classifiers.items()},
        "generator": {"weights": generator.weights, "tasks": tasks},
        "exemplars": networks.replay_set.exemplars,
    }


def load_networks_state(networks: Networks, state: State, config: ResolvedConfig) -> None:
    generator = networks.generator
    state = tree_map_only(Tensor, lambda tensor: tensor.to(generator.device), state)
    for name, network in networks.classifiers.items():
        network.load_state_dict(state["networks"][name])
        network.importance = state["importance"][name]
    generator.weights = state["generator"]["weights"]
    generator.tasks = [load_task(task, generator, config) for task in state["generator"]["tasks"]]
    if config.exemplars:
        exemplars = [(label, x[: config.exemplars].clone()) for label, x in state["exemplars"]]
        networks.replay_set = ReplaySet(exemplars=exemplars)


def get_task_state(task: FinishedTask) -> State:
    layers, mixture = task.task_layers.state_dict(), None
    if isinstance(prior := task.prior, GaussianMixture):
        rows, columns = torch.tril_indices(*prior.scale_tril.shape[1:])
        packed = downcast_if_lossless(prior.scale_tril.cpu()[:, rows, columns])
        mixture = {"weights": prior.weights, "means": prior.means, "packed_scale_tril": packed}
    return {
        "sample_counts": task.sample_counts,
        "channel_ranges": task.channel_ranges,
        "packed_masks": task.packed_masks,
        "task_layers": {name: downcast_if_lossless(tensor) for name, tensor in layers.items()},
        "mixture": mixture,
    }


def load_task(state: State, generator: GrowingGenerator, config: ResolvedConfig) -> FinishedTask:
    widths = [stop - start for start, stop in state["channel_ranges"][1:]]
    class_count = len(state["task_layers"]["label_embedding.weight"])
    layers = generator.architecture.build_task_layers(class_count, widths)
    layers.load_state_dict(state["task_layers"])
    prior: Prior = StandardNormal(config.latent)
    if mixture := state["mixture"]:
        scale_tril = mixture["means"].new_zeros(*mixture["means"].shape, config.latent)
        rows, columns = torch.tril_indices(config.latent, config.latent, device=generator.device)
        scale_tril[:, rows, columns] = mixture["packed_scale_tril"].float()
        prior = GaussianMixture(mixture["weights"], mixture["means"], scale_tril)
    return FinishedTask(
        channel_ranges=state["channel_ranges"],
        packed_masks=state["packed_masks"],
        task_layers=layers.to(generator.device).eval(),
        prior=prior,
        sample_counts=state["sample_counts"],
    )


def downcast_if_lossless(tensor: Tensor) -> Tensor:
    is_lossless = tensor.is_floating_point() and torch.equal(tensor.half().float(), tensor)
    return tensor.half() if is_lossless else tensor
