"""From a user's images to the networks' input: the pixels themselves, or frozen features.

The features come from `PatchNetwork`, which is built in, or from a pretrained timm model. `encode`
passes its own result through, so images that are used again are encoded only once.
"""

import zlib
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from huggingface_hub import try_to_load_from_cache

from .config import ResolvedConfig
from .data.inputs import EncodedImages, Images, resize_and_convert
from .data.transform import ImageTransform
from .method.replay import ClassBalancedBuffer, normalize_images
from .privacy import winsorize_
from .runtime import full_precision

PATCH_SIZE = 4
FILTER_COUNTS = 256, 384  # of each layer
THRESHOLD_FACTORS = 2.0, 1.0  # times the mean response at a position: weaker ones become zero
POOLED_SIZES = 8, 2  # after each layer
TEXTURE_COUNT = 128  # principal components that are kept of the first layer
TEXTURE_MAP_SIZE = 4  # at which the textures are part of the output too
TEXTURE_WEIGHT = 0.4  # on photographs they then vary about as much as the second layer
THUMBNAIL_SIZE = 6  # it keeps the brightness and color that contrast normalization removes
CONTRAST_EPSILONS = 0.008, 0.1  # added to an input's variance, so that noise is not amplified
WHITENING_EPSILONS = 0.15, 0.3  # likewise for the weak axes of patches, and of textures
MAX_CPU_RESPONSE_NUMEL = 2**19  # so that they stay in the cache
BATCH_SIZE = 64
GPU_BATCH_PIXELS = 2**19  # with 64 small images, a GPU would be launch-bound
CALIBRATION_SAMPLE_COUNT = 2048
TIMM_ALIASES = {  # the source and the image size
    # It was trained at 518 pixels, which takes a CPU twelve times as long.
    "dinov2": ("vit_small_patch14_dinov2.lvd142m@4610ca143709d58a633b6397a74412c2c3842454", 168),
}
State = dict[str, Any] | None


class PatchNetwork(nn.Module):
    """Two layers of k-means filters (Coates et al. 2011): from images in [0, 1] to (N, 5228).

    The first responds to small patches, and gives an 8×8 map of textures. The second responds to
    those. Both are fitted to synthetic images of overlapping discs, which have the edges and flat
    areas of photographs. So they hold nothing of any user's images, and always see color.
    """

    checksum = None  # its filters are saved with the model
    feature_dim = (
        TEXTURE_COUNT * TEXTURE_MAP_SIZE**2
        + 2 * FILTER_COUNTS[1] * POOLED_SIZES[1] ** 2
        + 3 * THUMBNAIL_SIZE**2
    )

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(3, FILTER_COUNTS[0], PATCH_SIZE, bias=False)
        self.textures = nn.Conv2d(2 * FILTER_COUNTS[0], TEXTURE_COUNT, 1)
        self.second = nn.Conv2d(TEXTURE_COUNT, FILTER_COUNTS[1], 1, bias=False)
        self.requires_grad_(False)

    def fit_filters(self) -> None:
        """Layer by layer: whiten, and cluster by direction. The result is always the same."""
        rng = torch.Generator().manual_seed(0)
        images = generate_disc_images(64, rng)
        patches = F.unfold(images[:32], PATCH_SIZE).mT.flatten(0, 1)
        patches = F.layer_norm(patches, patches.shape[1:], eps=CONTRAST_EPSILONS[0])
        axes = compute_whitening_matrix(patches, WHITENING_EPSILONS[0], patches.shape[1])
        filters = fit_spherical_k_means(patches @ axes, FILTER_COUNTS[0], rng) @ axes.T
        filters -= filters.mean(1, keepdim=True)  # invariant to brightness
        self.first.weight.copy_(filters.view_as(self.first.weight))

        pooled = self.apply_first_layer(images).sqrt().movedim(1, 3).flatten(0, 2)
        axes = compute_whitening_matrix(pooled, WHITENING_EPSILONS[1], TEXTURE_COUNT)
        axes /= (pooled @ axes).var(0).mean().sqrt()
        self.textures.weight.copy_(axes.T[:, :, None, None])
        cast(Tensor, self.textures.bias).copy_(-pooled.mean(0) @ axes)
        textures = (pooled - pooled.mean(0)) @ axes
        textures = F.rms_norm(textures, [TEXTURE_COUNT], eps=CONTRAST_EPSILONS[1])
        filters = fit_spherical_k_means(textures, FILTER_COUNTS[1], rng)
        self.second.weight.copy_(filters[:, :, None, None])

    def forward(self, images: Tensor) -> Tensor:
        chunk_size = max(1, MAX_CPU_RESPONSE_NUMEL // (FILTER_COUNTS[0] * images.shape[2] ** 2))
        is_chunked = images.is_cpu and not torch.compiler.is_compiling()  # a graph takes any N
        chunks = images.split(chunk_size) if is_chunked else [images]
        first = torch.cat([self.apply_first_layer(chunk) for chunk in chunks])
        outputs = (
            TEXTURE_WEIGHT * self.textures(pool_gaussian(first, TEXTURE_MAP_SIZE).sqrt()),
            self.apply_second_layer(self.textures(first.sqrt())).sqrt(),
            F.adaptive_avg_pool2d(images, THUMBNAIL_SIZE),
        )
        return torch.cat([output.flatten(1) for output in outputs], 1)

    def apply_first_layer(self, images: Tensor) -> Tensor:
        moments = torch.stack([images, images.square()], 1).mean(2)
        mean, mean_square = F.avg_pool2d(moments, PATCH_SIZE, 1).split(1, 1)
        variance = mean_square - mean.square() + CONTRAST_EPSILONS[0]
        responses = self.first(images.contiguous(memory_format=torch.channels_last))
        return threshold_and_pool(responses, variance, THRESHOLD_FACTORS[0], POOLED_SIZES[0])

    def apply_second_layer(self, textures: Tensor) -> Tensor:
        variance = textures.square().mean(1, keepdim=True) + CONTRAST_EPSILONS[1]
        responses = self.second(textures)
        return threshold_and_pool(responses, variance, THRESHOLD_FACTORS[1], POOLED_SIZES[1])


def threshold_and_pool(responses: Tensor, variance: Tensor, factor: float, size: int) -> Tensor:
    """Each normalized response's excess over the threshold: positive channels, then negative."""
    magnitudes = responses.mul_(variance.rsqrt()).abs()
    threshold = factor * magnitudes.mean(1, keepdim=True)
    both, positive = (
        pool_gaussian(x.sub_(threshold).relu_(), size) for x in (magnitudes, responses)
    )
    return torch.cat([positive, both - positive], 1).clamp_(min=1e-8)  # the root of 0 is slow


def pool_gaussian(x: Tensor, output_size: int) -> Tensor:
    """Means in Gaussian windows whose standard deviation is half their stride."""
    _, channels, size, _ = x.shape
    centers, positions = (
        (torch.arange(count, device=x.device).to(x) + 0.5) / count for count in (output_size, size)
    )
    distances = 2 * output_size * (positions - centers[:, None])  # in standard deviations
    weights = (-(distances**2) / 2).masked_fill(distances.abs() > 4, -torch.inf).softmax(1)
    rows = weights @ x.movedim(1, 3).flatten(2)
    return (weights @ rows.unflatten(2, (size, channels))).movedim(3, 1)


def compute_whitening_matrix(points: Tensor, epsilon: float, axis_count: int) -> Tensor:
    """(dimensions, axis_count): the principal axes, each divided by its standard deviation."""
    variances, axes = (x[..., -axis_count:] for x in torch.linalg.eigh(points.T.cov()))
    return axes * (variances / variances.mean() + epsilon).rsqrt()


def generate_disc_images(count: int, rng: torch.Generator) -> Tensor:
    """(count, 3, 32, 32): discs that occlude each other, many small and a few large."""
    images = torch.zeros(count, 3, 64, 64)
    y, x = torch.meshgrid(torch.arange(64), torch.arange(64), indexing="ij")
    for _ in range(150):
        center_y, center_x, curvature, gray = torch.rand(4, count, 1, 1, 1, generator=rng)
        color = gray + 0.1 * torch.randn(count, 3, 1, 1, generator=rng)
        radius = 2 / (curvature + 0.05)
        mask = (y - 64 * center_y) ** 2 + (x - 64 * center_x) ** 2 < radius**2
        images = torch.where(mask, color, images)
    return F.interpolate(images.clamp(0, 1), 32, mode="bilinear", antialias=True)


def fit_spherical_k_means(points: Tensor, cluster_count: int, rng: torch.Generator) -> Tensor:
    """Unit vectors (cluster_count, dimensions). Points are assigned by absolute projection."""
    centers = F.normalize(torch.randn(cluster_count, points.shape[1], generator=rng))
    for _ in range(10):
        projections = points @ centers.T
        nearest = projections.abs().argmax(1)
        weighted_points = points * projections.gather(1, nearest[:, None])
        centers = F.normalize(centers.index_add(0, nearest, weighted_points))
    return centers


class PixelEncoder:
    """The paper's input: the networks read images, and G generates them."""

    feature_dim = None

    def __init__(self, config: ResolvedConfig, device: torch.device) -> None:
        self.transform = ImageTransform(config.size)
        self.channels = config.channels
        self.device = device

    def encode(self, images: Any, mirror: bool, is_cropped: bool = False) -> np.ndarray:
        return resize_and_convert(images, self.transform, self.channels)

    def get_views(self, encoded: Any) -> list[Tensor]:
        return [normalize_images(torch.tensor(encoded, device=self.device))]

    def build_buffer(
        self, groups: dict[int, Images], mirror: bool, calibrate: bool = False
    ) -> ClassBalancedBuffer:
        def convert_to_tensor(images: Images) -> Tensor:
            writable = np.require(self.encode(images, mirror), requirements="W")
            return torch.as_tensor(writable, device=self.device)

        return ClassBalancedBuffer([(label, convert_to_tensor(groups[label])) for label in groups])

    def get_state(self) -> State:
        return None


class FeatureEncoder(nn.Module):
    """A frozen network, and a center and a scale for its features, which the first task sets."""

    center: Tensor
    scale: Tensor

    def __init__(self, config: ResolvedConfig, state: State) -> None:
        super().__init__()
        self.network: PatchNetwork | PretrainedNetwork
        if config.encoder == "patches":
            self.network, self.transform = PatchNetwork(), ImageTransform(config.size)
            if not state:
                self.network.fit_filters()
        else:
            self.network = PretrainedNetwork(config.encoder, state and state["pretrained"])
            self.transform = self.network.transform
        self.feature_dim = self.network.feature_dim
        self.register_buffer("center", torch.zeros(self.feature_dim))
        self.register_buffer("scale", torch.ones(()))
        if state:
            if state["checksum"] != self.network.checksum:
                raise ValueError(
                    f"this model was trained with other weights of encoder={config.encoder!r}: "
                    f"expected the checksum {state['checksum']}, got {self.network.checksum}"
                )
            self.load_state_dict(state["tensors"], strict=config.encoder == "patches")

    def forward(self, pixels: Tensor, mirror: bool) -> Tensor:
        """From uint8 images (N, size, size, 3) to float16 (N, views, feature_dim)."""
        images = pixels.movedim(3, 1) / 255
        views = [images, images.flip(3)] if mirror else [images]
        return torch.stack([self.network(view) for view in views], 1).half()

    def standardize(self, features: Tensor) -> Tensor:
        return (features.float() - self.center) / self.scale

    @torch.no_grad()
    @full_precision()
    def encode(self, images: Images, mirror: bool, is_cropped: bool = False) -> EncodedImages:
        """`is_cropped` says that the images have been through `self.transform` already."""
        if isinstance(images, EncodedImages):
            return images
        transform = ImageTransform(self.transform.size) if is_cropped else self.transform
        views = np.empty((len(images), 1 + mirror, self.feature_dim), np.float16)
        checksums, is_blank = np.empty(len(images), np.uint32), np.empty(len(images), bool)
        gpu_batch_size = max(BATCH_SIZE, GPU_BATCH_PIXELS // self.transform.size**2)
        batch_size = BATCH_SIZE if self.center.is_cpu else gpu_batch_size
        for start in range(0, len(images), batch_size):
            rows = slice(start, start + batch_size)
            pixels = resize_and_convert(images[rows], transform, channels=3)
            checksums[rows] = [zlib.crc32(image.tobytes()) for image in pixels]
            is_blank[rows] = (pixels == pixels[:, :1, :1]).all((1, 2, 3))
            views[rows] = (
                self(torch.tensor(pixels, device=self.center.device), mirror).cpu().numpy()
            )
        return EncodedImages(views, checksums, is_blank)

    def get_views(self, encoded: Any) -> list[Tensor]:
        features = torch.tensor(encoded.views, device=self.center.device)
        return list(self.standardize(features).unbind(1))

    def build_buffer(
        self, groups: dict[int, Images], mirror: bool, calibrate: bool = False
    ) -> ClassBalancedBuffer:
        """Float16 vectors, winsorized in each class. A flipped image counts as one more sample."""

        def encode_class(images: Images) -> Tensor:
            views = torch.tensor(self.encode(images, mirror).views, device=self.center.device)
            return winsorize_(views).flatten(0, 1)

        buffer = ClassBalancedBuffer([(i, encode_class(groups[i])) for i in groups], Tensor.float)
        if calibrate:  # one scale for all features
            subset = buffer.samples[
                :: max(1, len(buffer.samples) // CALIBRATION_SAMPLE_COUNT)
            ].float()
            self.center = subset.mean(0)
            std = (subset - self.center).square().mean().sqrt()
            self.scale = std.maximum(0.1 * subset.square().mean().sqrt()).clamp(min=1e-3)
        for chunk in buffer.samples.split(BATCH_SIZE):
            chunk.copy_(self.standardize(chunk))
        return buffer

    def get_state(self) -> State:
        """Pretrained weights are omitted: their checksum identifies them."""
        if isinstance(self.network, PatchNetwork):
            return {"checksum": None, "tensors": dict(self.state_dict())}
        tensors = dict(self.named_buffers(recurse=False))
        return {
            "checksum": self.network.checksum,
            "tensors": tensors,
            "pretrained": self.network.state,
        }


class PretrainedNetwork(nn.Module):
    """A timm model: from images (N, 3, size, size) in [0, 1] to the input of its last layer."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, saved: State) -> None:
        """`saved` is `self.state` of a trained model. `name` may be another copy of its weights."""
        super().__init__()
        source, image_size = TIMM_ALIASES.get(name, (name, None))
        crop_mode = None
        if saved:
            if name == saved["name"] and saved["source"]:
                source = saved["source"]
            image_size, crop_mode = saved["image_size"], saved["crop_mode"]
        self.model = load_timm_model(source, image_size)
        data_config = self.model.pretrained_cfg
        self.transform = build_timm_transform(name, data_config, image_size, crop_mode)
        self.state = {
            "name": name,
            "source": pin_hub_revision(source, data_config),
            "image_size": image_size,
            "crop_mode": self.transform.crop_mode,
        }
        self.register_buffer("mean", torch.tensor(data_config["mean"]).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(data_config["std"]).view(-1, 1, 1))
        self.checksum = 0
        for key, tensor in sorted(self.model.state_dict().items()):
            if key != "pos_embed":  # it is resampled, so its last bits vary by processor
                self.checksum = zlib.crc32(tensor.contiguous().numpy(), self.checksum)
        self.feature_dim = self.model.head_hidden_size
        if not saved:
            output = self(torch.zeros(1, 3, self.transform.size, self.transform.size))
            if (shape := getattr(output, "shape", type(output))) != (1, self.feature_dim):
                raise ValueError(
                    f"encoder={name!r} must give a vector of {self.feature_dim} features for an "
                    f"image, got {shape}: choose a model with global pooling"
                )

    def forward(self, images: Tensor) -> Tensor:
        return self.model((images - self.mean) / self.std)


def load_timm_model(source: str, image_size: int | None) -> Any:
    """`source` is local-dir:DIRECTORY, or a name in timm or on the hub, with any @REVISION."""
    try:
        import timm
    except ModuleNotFoundError:
        raise ValueError(
            f'the encoder {source} needs timm: pip install ".[pretrained]" in the clone, '
            "or choose pixels or patches"
        ) from None
    name, _, revision = source.removeprefix("timm/").partition("@")
    overlay = None
    if ":" in source:
        name = source
    elif "/" in name:
        name = f"hf-hub:{source}"
    elif not timm.is_model(name):
        raise ValueError(f"encoder must be pixels, patches, dinov2 or a timm model, got {source!r}")
    try:
        if revision and ":" not in name:
            overlay = {
                "hf_hub_id": f"{timm.get_pretrained_cfg_value(name, 'hf_hub_id')}@{revision}"
            }
        model = timm.create_model(
            name,
            pretrained=True,
            num_classes=0,
            img_size=image_size,
            pretrained_cfg_overlay=overlay,
        )
    except Exception as error:  # the hub's client raises many types
        raise ValueError(
            f"could not load the weights of the encoder {source} ({error}): connect to "
            "huggingface.co once, or give a copy of them as --encoder local-dir:DIRECTORY"
        ) from error
    return model.eval().requires_grad_(False)


def pin_hub_revision(source: str, data_config: dict[str, Any]) -> str:
    """`source` with the tag and the commit that were loaded, since both defaults can change."""
    if "@" in source or source.startswith("local-dir:") or not data_config.get("hf_hub_id"):
        return source
    if data_config.get("source") != "hf-hub" and data_config.get("tag"):
        source = f"{data_config['architecture']}.{data_config['tag']}"
    for name in data_config.get("hf_hub_filename"), "model.safetensors", "pytorch_model.bin":
        if name and isinstance(path := try_to_load_from_cache(data_config["hf_hub_id"], name), str):
            return f"{source}@{Path(path).parent.name}"
    return source


def build_timm_transform(
    name: str, data_config: dict[str, Any], image_size: int | None, saved_crop_mode: Any
) -> ImageTransform:
    """The evaluation transform of timm. Released models keep the one with which they learned."""
    channels, height, width = data_config["input_size"]
    size, crop_fraction = image_size or width, data_config.get("crop_pct")
    if saved_crop_mode == "unrounded":
        return ImageTransform(size, "unrounded", crop_fraction or 1.0, "bicubic")
    crop_mode: Any = data_config.get("crop_mode") or "center"
    transform = ImageTransform(
        size, crop_mode, crop_fraction or 0.875, data_config["interpolation"]
    )
    is_supported = {
        "input_size": channels == 3 and height == width,
        "crop_mode": crop_mode in ("center", "squash"),
        "crop_pct": transform.crop_fraction <= 1,
        "interpolation": transform.interpolation in ("bilinear", "bicubic"),
    }
    if key := next((key for key, value in is_supported.items() if not value), None):
        raise ValueError(
            f"encoder={name!r} has {key}={data_config[key]!r}, which is not supported: choose a "
            "model that takes a square RGB crop without padding"
        )
    return transform


Encoder = PixelEncoder | FeatureEncoder


def build_encoder(config: ResolvedConfig, device: torch.device, state: State = None) -> Encoder:
    """A new encoder or, with `state`, that of a saved model."""
    if config.encoder == "pixels":
        return PixelEncoder(config, device)
    return FeatureEncoder(config, state).to(device)
