"""Convert a model file of an earlier format to the current one. No other code knows old formats."""

import re
from pathlib import Path
from typing import Any

import torch

State = dict[str, Any]
# Format 1 recorded these as a run's overrides even if the command had omitted them.
FORMAT_1_DEFAULTS = {
    "batch": 64,
    "gradient_penalty": 10.0,
    "aux_strength": 10.0,
    "classifier_strength": 10.0,
    "fisher_samples": 1024,
    "replay": 100_000,
}
DEFAULT_SAMPLE_COUNT = 1000  # for a class whose count format 1 did not record
FORMAT_2_REMOVED_SETTINGS = ("real_share", "distillation")
FORMAT_2_ADDED_SETTINGS = {  # at the values that format 1 implied
    "encoder": "pixels",
    "bits": 0,
    "blend": 5,  # not implied, but safe
    "class_images": 2_000_000,
    "normalise": True,
    "critic_steps": 1,
    "generated_share": 0.0,
    "bf16": False,
    "shrinkage": 0.0,
    "closing_images": 0,
    "closing_classes": 0,
    "redraws": 0,
    "rarity": 0.0,
    "warm_up": 0.0,
    "residual_noise": 0.0,
}
FORMAT_2_TASK_LAYER_KEYS = {
    "labels": "labels.weight",
    "output": "output.weight",
    "bias": "output.bias",
    r"gain(\d)": r"norms.\1.weight",
    r"shift(\d)": r"norms.\1.bias",
    r"mean(\d)": r"norms.\1.running_mean",
    r"var(\d)": r"norms.\1.running_var",
}
FORMAT_3_KEYS = {  # for the dictionary at each path; `*` is any key or index
    "": {"keeps_grey": "is_grayscale_fixed"},
    "encoder/tensors": {"centre": "center"},
    "generator/tasks/*": {
        "classes": "sample_counts",
        "spans": "channel_ranges",
        "bits": "packed_masks",
        "own": "task_layers",
    },
    "generator/tasks/*/own": {"labels.weight": "label_embedding.weight", "error": "residual_std"},
    "generator/tasks/*/mixture": {"triangles": "packed_scale_tril"},
    "run": {"chosen": "override_names", "planned": "planned_task_count"},
    **{
        path: {r"trunk\.1\.(.*)": r"backbone.hidden.\1", r"trunk\.(.*)": r"backbone.\1"}
        for path in ("networks/*", "importance/*", "run/inputs/init_weights")
    },
}


def migrate_checkpoint(state: State, path: Path) -> State:
    if state["format"] == 1:
        state = migrate_format_1(state, path)
    return migrate_format_2(state) if state["format"] == 2 else state


def migrate_format_2(old: State) -> State:
    """Rename keys, and remove what can reveal one image. The next task estimates a new Fisher."""
    config = old["config"]
    is_safe = config["consolidation"] == "si" and config["encoder"] == "pixels"
    importance = old["importance"] if is_safe else {role: {} for role in old["importance"]}
    state = old | {"format": 3, "importance": importance}
    if config["encoder"] != "pixels":  # a vector was stored as an image of one pixel
        state["exemplars"] = [(label, vectors.flatten(1)) for label, vectors in old["exemplars"]]
    if config["encoder"] not in ("pixels", "patches"):
        pretrained = {"name": config["encoder"], "source": None, "crop_mode": "unrounded"}
        pretrained["image_size"] = 168 if config["encoder"] == "dinov2" else None
        state["encoder"] = old["encoder"] | {"pretrained": pretrained}
    if "run" in old and old["run"]["inputs"]["dataset"] == "folder":
        # A checksum could cover a single image, unless its class has passed the check of its size.
        inputs = dict(old["run"]["inputs"])
        is_checked = config["blend"] >= 5 and config["method"] in ("tmn", "dgmw")
        learned = {label for task in old["tasks"] for label in task if is_checked}
        inputs["test_images"] = dict.fromkeys(inputs["test_images"])
        inputs["training_images"] = {
            name: checksum if name in learned else None
            for name, checksum in inputs["training_images"].items()
        }
        state["run"] = old["run"] | {"inputs": inputs}
    for path, patterns in reversed(FORMAT_3_KEYS.items()):  # children before their parents
        state = rename_keys(state, path.split("/") if path else [], patterns)
    return state


def migrate_parameter_names(values: State) -> State:
    """For a file beside model.pt that is keyed by the names of a network's parameters."""
    return rename_keys(values, [], FORMAT_3_KEYS["networks/*"])


def rename_keys(value: Any, path: list[str], patterns: dict[str, str]) -> Any:
    """A copy of `value`, in which the first pattern that matches a key at `path` replaces it."""
    if isinstance(value, list):
        return [rename_keys(item, path[1:], patterns) for item in value]
    if not isinstance(value, dict):
        return value
    if path:
        keys = [key for key in value if path[0] in ("*", key)]
        return value | {key: rename_keys(value[key], path[1:], patterns) for key in keys}
    renamed = {}
    for key, item in value.items():
        matches = (m.expand(new) for old, new in patterns.items() if (m := re.fullmatch(old, key)))
        renamed[next(matches, key)] = item
    return renamed


def migrate_format_1(old: State, path: Path) -> State:
    tasks, first_class = [], 0
    for memory in old["generator"]["memories"]:
        tasks.append(migrate_format_1_task(memory, first_class))
        first_class += len(memory["own"]["labels"])
    config = {
        name: value
        for name, value in old["config"].items()
        if name not in FORMAT_2_REMOVED_SETTINGS
    } | FORMAT_2_ADDED_SETTINGS
    state = old | {
        "format": 2,
        "config": config,
        "encoder": None,
        "keeps_grey": False,  # format 1 did not record whether grayscale was a choice
        "generator": {"weights": old["generator"]["weights"], "tasks": tasks},
    }
    if "run" in old:
        state["run"] = migrate_format_1_run(old["run"], config, path)
    return state


def migrate_format_1_task(memory: State, first_class: int) -> State:
    layers = rename_keys(memory["own"], [], FORMAT_2_TASK_LAYER_KEYS)
    layers |= {
        f"norms.{i}.num_batches_tracked": torch.tensor(0) for i in range(len(memory["masks"]))
    }
    mixture = dict(memory["prior"])
    scale_tril = mixture.pop("roots")
    mixture["triangles"] = scale_tril[:, *torch.tril_indices(*scale_tril.shape[1:])]
    counts = [int(count) for count in mixture["weights"].sum(1)]
    if mixture["means"].count_nonzero() == 0:  # N(0, I) did not count its images
        counts = [DEFAULT_SAMPLE_COUNT] * len(counts)
    return {
        "classes": dict(enumerate(counts, first_class)),
        "spans": memory["spans"],
        "bits": memory["masks"],
        "own": layers,
        "mixture": mixture,  # even if it is N(0, I), which would now use other random numbers
    }


def migrate_format_1_run(run: State, config: State, path: Path) -> State:
    identity, results = run["identity"], run["results"]

    def get_checksums(prefix: str) -> dict[str, int]:
        return {k.removeprefix(prefix): v for k, v in identity.items() if k.startswith(prefix)}

    tasks = identity["the class order or tasks"]
    is_finished = path.with_name("matrix.png").exists()  # format 1 had no other sign of it
    return {
        "inputs": {
            "dataset": identity["dataset"],
            "validate": identity["validate"],
            "tasks": tasks,
            "init_weights": identity["the weights of --init"],
            "training_images": get_checksums("the training images of "),
            "test_images": get_checksums("the test images of "),
        },
        "chosen": [k for k in config if identity.get(k) not in (None, FORMAT_1_DEFAULTS.get(k))],
        "planned": len(results["tasks"]) if is_finished else len(tasks),
        "results": results,
    }
