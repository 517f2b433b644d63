"""`ResolvedConfig` defines every setting. `Config` holds a user's overrides of `recipes.py`."""

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from .recipes import NO_ADDITIONS, RECIPES, SHARED_DEFAULTS

VARIANT = "The variant"
ARCHITECTURE = "The architecture, which is fixed after the first task"
TRAINING = "Training"
CONSOLIDATION = "Consolidation"
ADDITIONS = "Our additions to the paper"
RUNTIME = "The machine"

POSITIVE, NON_NEGATIVE, FRACTION, PROPER_FRACTION = (
    "positive",
    "non-negative",
    "in [0, 1]",
    "in [0, 1)",
)
BOUNDS = {
    POSITIVE: lambda value: 0 < value < math.inf,
    NON_NEGATIVE: lambda value: 0 <= value < math.inf,
    FRACTION: lambda value: 0 <= value <= 1,
    PROPER_FRACTION: lambda value: 0 <= value < 1,
}
BUILTIN_ENCODERS = ("pixels", "patches")
MAX_GRAYSCALE_PIXEL_SIZE = 64  # a larger grayscale image is treated as a photograph


def define_setting(group: str, doc: str, bounds: str | None = None) -> Any:
    return field(doc=doc, metadata={"group": group, "bounds": bounds})


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig:
    """A value for every setting. Each field is also a flag, and its `doc` is the flag's help."""

    recipe: Literal["tuned", "paper"] = define_setting(
        VARIANT, "paper is the paper's method. tuned adds to it, and is faster and more accurate."
    )
    seed: int = define_setting(
        VARIANT, "On one CPU and thread count, a seed gives a bit-identical model.", NON_NEGATIVE
    )
    method: Literal["tmn", "dgmw", "joint", "finetune"] = define_setting(
        VARIANT,
        "dgmw has no C and no consolidation. joint and finetune, the upper and lower bounds, have "
        "no generator.",
    )
    bits: Literal[0, 8, 10, 12, 14, 16] = define_setting(
        VARIANT, "The bit depth that your camera uses in 16-bit image files. 0 takes the file's."
    )
    class_images: int = define_setting(
        VARIANT, "Maximum images of one class in a task. A larger class is subsampled.", POSITIVE
    )
    blend: int = define_setting(
        VARIANT,
        "Minimum images in a class. A small class's pixels are seen only as means of this many. "
        "With 1, model.pt can reveal your images.",
        POSITIVE,
    )
    exemplars: int = define_setting(
        VARIANT, "Real images stored in model.pt for each class, as in DGMw-R.", NON_NEGATIVE
    )

    encoder: str = define_setting(
        ARCHITECTURE,
        "What G generates: pixels; or features from patches, dinov2 or a timm model by name. "
        "patches is built in, and the default for photographs, unless the recipe is paper.",
    )
    size: Literal[28, 32, 64] = define_setting(
        ARCHITECTURE, "Images are resized to this. (default: 28 for arrays of that size, or 32)"
    )
    channels: Literal[1, 3] = define_setting(
        ARCHITECTURE, "Grayscale or RGB. (default: as the first task's images)"
    )
    backbone: Literal["dcgan", "conv3", "resnet6", "resnet18", "mlp"] = define_setting(
        ARCHITECTURE,
        "The backbone of D and of C. With resnet6, which has batch normalization, D uses dcgan. "
        "Features need mlp.",
    )
    normalise: bool = define_setting(ARCHITECTURE, "Group normalization in the dcgan backbone.")
    width: int = define_setting(
        ARCHITECTURE, "Channels or units of the backbone's first layer.", POSITIVE
    )
    generator_width: int = define_setting(
        ARCHITECTURE, "Initial channels of G's last shared layer.", POSITIVE
    )
    latent: int = define_setting(ARCHITECTURE, "Dimension of z.", POSITIVE)

    steps: int = define_setting(
        TRAINING,
        "Steps of G in each task. Every phase scales with it, so it trades time for accuracy.",
        POSITIVE,
    )
    batch: int = define_setting(TRAINING, "Batch size of G, D' and C.", POSITIVE)
    critic_steps: int = define_setting(TRAINING, "Steps of D for each step of G.", POSITIVE)
    critic_batch: int = define_setting(
        TRAINING, "Real samples, and as many generated ones, in a step of D.", POSITIVE
    )
    lr: float = define_setting(TRAINING, "Learning rate of D' and C.", POSITIVE)
    generator_lr: float = define_setting(TRAINING, "Learning rate of G.", POSITIVE)
    critic_weight: float = define_setting(
        TRAINING,
        "Learning rate of D, as a multiple of --lr. It weighs eq. 3 against eq. 1.",
        NON_NEGATIVE,
    )
    momentum: float = define_setting(TRAINING, "Adam's β1 for D'.", PROPER_FRACTION)
    decay: float = define_setting(
        TRAINING, "Final fraction of a task, over which learning rates decay to zero.", FRACTION
    )
    gradient_penalty: float = define_setting(TRAINING, "λ_GP in eq. 3.", NON_NEGATIVE)
    sparsity: float = define_setting(
        TRAINING,
        "Weight of R_M in eq. 8. More makes G smaller and faster, and its samples worse.",
        NON_NEGATIVE,
    )
    label_weight: float = define_setting(
        TRAINING, "λ_G in eq. 8. With more, G generates only typical samples.", NON_NEGATIVE
    )
    replay: int = define_setting(
        TRAINING,
        "Maximum generated samples over all classes. A class has at most 25 for each of --steps.",
        POSITIVE,
    )
    generated_share: float = define_setting(
        TRAINING, "Fraction of the new classes' samples in S' that G generates.", FRACTION
    )
    bf16: bool = define_setting(
        TRAINING,
        "Autocast to bfloat16 where it is native. Weights and predictions stay in float32.",
    )

    consolidation: Literal["ewc", "si", "none"] = define_setting(
        CONSOLIDATION, "A weight's importance: the Fisher (ewc), or synaptic intelligence (si)."
    )
    consolidate: Literal["both", "aux", "classifier"] = define_setting(
        CONSOLIDATION, "Which of D' (aux) and C (classifier) is consolidated."
    )
    aux_strength: float = define_setting(CONSOLIDATION, "λ_D' in eq. 1.", NON_NEGATIVE)
    classifier_strength: float = define_setting(CONSOLIDATION, "λ_C in eq. 4.", NON_NEGATIVE)
    fisher_samples: int = define_setting(
        CONSOLIDATION, "Samples for each Fisher, but at most three for each of --steps.", POSITIVE
    )

    reconstruction: float = define_setting(
        ADDITIONS,
        "Weight of G's error in reconstructing real samples from their principal components.",
        NON_NEGATIVE,
    )
    redraws: int = define_setting(
        ADDITIONS, "Steps of G on that error alone, after each adversarial step.", NON_NEGATIVE
    )
    modes: int = define_setting(
        ADDITIONS,
        "With --reconstruction, the maximum Gaussians of a class in z's prior. 0 is N(0, I).",
        NON_NEGATIVE,
    )
    shrinkage: float = define_setting(
        ADDITIONS,
        "Weight, in samples, with which each Gaussian is shrunk towards the pooled covariance.",
        NON_NEGATIVE,
    )
    rarity: float = define_setting(
        ADDITIONS, "A Gaussian's weight is multiplied by its variance to this power.", NON_NEGATIVE
    )
    residual_noise: float = define_setting(
        ADDITIONS, "Noise on replayed features, as a multiple of G's residual.", NON_NEGATIVE
    )
    closing: float = define_setting(
        ADDITIONS,
        "Steps of the classifier training phase, which follows G's, for each of --steps.",
        NON_NEGATIVE,
    )
    closing_images: int = define_setting(
        ADDITIONS, "With fewer images so far, that phase is shorter, down to 15%.", NON_NEGATIVE
    )
    closing_classes: int = define_setting(ADDITIONS, "Likewise, with fewer classes.", NON_NEGATIVE)
    warm_up: float = define_setting(
        ADDITIONS, "Fraction of that phase over which learning rates rise from zero.", FRACTION
    )
    critic_pace: float = define_setting(
        ADDITIONS, "Factor on the learning rates of D and D' before that phase.", NON_NEGATIVE
    )
    all_generated: bool = define_setting(
        ADDITIONS, "From the second task on, D' and C see the new classes only as G's samples."
    )
    augment: float = define_setting(
        ADDITIONS, "Strength of a random affine transform of pixels.", NON_NEGATIVE
    )
    mirror: bool = define_setting(
        ADDITIONS, "Also learn horizontal flips. Right for objects, wrong for digits and letters."
    )
    noise: float = define_setting(
        ADDITIONS, "Strength of random contrast, brightness and noise in pixels.", NON_NEGATIVE
    )
    smoothing: float = define_setting(ADDITIONS, "Label smoothing.", PROPER_FRACTION)
    label_share: float = define_setting(
        ADDITIONS, "Fraction of C's loss that is on the labels, and not distillation.", FRACTION
    )

    device: Literal["auto", "cpu", "cuda"] = define_setting(
        RUNTIME, "auto selects a GPU if there is one."
    )
    backend: Literal["auto", "triton", "numba", "torch"] = define_setting(
        RUNTIME, "The kernels. auto is Triton on a GPU and Numba on a CPU; torch is the reference."
    )
    graphs: bool = define_setting(
        RUNTIME, "On a GPU, replay each step from a CUDA graph: small networks are launch-bound."
    )

    @property
    def has_generator(self) -> bool:
        return self.method in ("tmn", "dgmw")

    @property
    def has_additions(self) -> bool:
        return any(getattr(self, name) != value for name, value in NO_ADDITIONS.items())

    @property
    def min_class_size(self) -> int:
        return self.blend if self.has_generator else 1


FIELDS = {each.name: each for each in fields(ResolvedConfig)}
RUNTIME_FIELDS = [name for name in FIELDS if FIELDS[name].metadata["group"] == RUNTIME]
ARCHITECTURE_FIELDS = ["recipe", "method"]
ARCHITECTURE_FIELDS += [name for name in FIELDS if FIELDS[name].metadata["group"] == ARCHITECTURE]


class Config:
    """An immutable set of overrides. The recipe and the first task's images decide the rest.

    Args:
        **overrides: Any flag of `python -m tmn_ref.train` that is a field of `ResolvedConfig`, with
            underscores: `Config(steps=100, encoder="pixels")`. None keeps the default.
    """

    overrides: dict[str, Any]

    def __init__(self, **overrides: Any) -> None:
        if unknown := sorted(overrides.keys() - FIELDS.keys()):
            raise TypeError(f"Config has no setting {unknown[0]!r}")
        values = {k: validate_setting(k, v) for k, v in overrides.items() if v is not None}
        object.__setattr__(self, "overrides", values)
        if self.exemplars and self.method in ("joint", "finetune"):
            raise ValueError(
                f"exemplars={self.exemplars} needs a generator, got method={self.method!r}"
            )
        if self.encoder not in (None, "pixels") and (name := self._find_pixel_setting()):
            raise ValueError(
                f"{name}={values[name]!r} needs encoder='pixels', got encoder={self.encoder!r}"
            )
        if self.backbone == "mlp" and self.encoder in (None, "pixels"):
            raise ValueError(
                f"backbone='mlp' needs a feature encoder, got encoder={self.encoder!r}"
            )

    def __getattr__(self, name: str) -> Any:
        """A setting's value, or None if it depends on the first task's images."""
        if name not in FIELDS:
            raise AttributeError(f"Config has no setting {name!r}")
        if name in self.overrides:
            return self.overrides[name]
        recipe = self.overrides.get("recipe", "tuned")
        values = {table[name] for table in RECIPES.values() if table["recipe"] == recipe}
        return values.pop() if len(values) == 1 else None

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"Config is immutable: use config.replace({name}={value!r}), and assign the result to "
            "model.config to change a model's next tasks"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.overrides == other.overrides

    def __hash__(self) -> int:
        return hash(frozenset(self.overrides.items()))

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{k}={v!r}' for k, v in self.overrides.items())})"

    def replace(self, **changes: Any) -> Config:
        return Config(**self.overrides | changes)

    def resolve(
        self, channels: int, height: int, width: int, source_size: int = 0
    ) -> ResolvedConfig:
        """Select a recipe for images of this shape, and apply the overrides.

        `source_size` is the images' longer side before any resizing, in pixels.
        """
        is_photograph = channels == 3 or max(height, width, source_size) > MAX_GRAYSCALE_PIXEL_SIZE
        default_encoder = (
            "patches" if is_photograph and not self._find_pixel_setting() else "pixels"
        )
        if (self.encoder or default_encoder) != "pixels":
            return ResolvedConfig(**RECIPES[self.recipe, "features"] | self.overrides)
        table = RECIPES[self.recipe, "grayscale" if (self.channels or channels) == 1 else "color"]
        table = table | {"size": 28 if height == width == 28 else 32}
        return ResolvedConfig(**table | self.overrides)

    def _find_pixel_setting(self) -> str | None:
        """The name of an override that is meaningful only if G generates pixels."""
        needs_pixels = {
            "recipe": self.recipe == "paper",
            "backbone": self.backbone not in (None, "mlp"),
            "channels": self.channels == 1,
            "augment": self.augment,
            "noise": self.noise,
        }
        return next((name for name, value in needs_pixels.items() if value), None)


def merge_checkpoint_config(saved: ResolvedConfig, **changes: Any) -> ResolvedConfig:
    """A trained model's settings with `changes`. Its runtime options are reset to the defaults."""
    changes = Config(**changes).overrides
    for name in ARCHITECTURE_FIELDS:
        if name == "encoder" and is_relocation(saved.encoder, changes.get(name, saved.encoder)):
            continue
        if changes.get(name, value := getattr(saved, name)) != value:
            raise ValueError(
                f"the model has {name}={value!r}, which cannot change to {changes[name]!r}"
            )
    runtime_defaults = {name: SHARED_DEFAULTS[name] for name in RUNTIME_FIELDS}
    return ResolvedConfig(**Config(**asdict(saved) | runtime_defaults | changes).overrides)


def is_relocation(old_encoder: str, new_encoder: str) -> bool:
    """Pretrained weights can be given under another name. Their checksum then decides."""
    return old_encoder not in BUILTIN_ENCODERS and new_encoder not in BUILTIN_ENCODERS


def get_runtime_options(config: ResolvedConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in RUNTIME_FIELDS}


def validate_setting(name: str, value: Any) -> Any:
    """Return `value`, with a NumPy scalar or a 0-d tensor converted to a Python value."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    annotation: Any = FIELDS[name].type
    if get_origin(annotation) is Literal:
        choices = get_args(annotation)
        if value not in choices or type(value) is not type(choices[0]):
            raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")
    elif type(value) is not annotation and (annotation, type(value)) != (float, int):
        raise ValueError(f"{name} must be a Python {annotation.__name__}, got {value!r}")
    if (bounds := FIELDS[name].metadata["bounds"]) and not BOUNDS[bounds](value):
        raise ValueError(f"{name} must be {bounds}, got {value!r}")
    return value
