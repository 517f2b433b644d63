"""Every default of `ResolvedConfig`, with its reason. `config.py` says what each setting is."""

from typing import Any

Table = dict[str, Any]

NO_ADDITIONS: Table = {
    "reconstruction": 0.0,
    "redraws": 0,
    "modes": 0,
    "shrinkage": 0.0,
    "rarity": 0.0,
    "residual_noise": 0.0,
    "closing": 0.0,
    "closing_images": 0,
    "closing_classes": 0,
    "warm_up": 0.0,
    "critic_pace": 1.0,
    "all_generated": False,
    "augment": 0.0,
    "mirror": False,
    "noise": 0.0,
    "smoothing": 0.0,
    "label_share": 0.0,
}

SHARED_DEFAULTS = NO_ADDITIONS | {
    "recipe": "tuned",
    "seed": 0,
    "method": "tmn",
    "bits": 0,
    "class_images": 20_000,
    "blend": 5,
    "exemplars": 0,
    "gradient_penalty": 10.0,  # as in WGAN-GP
    "generated_share": 0.0,
    "consolidation": "ewc",
    "consolidate": "both",
    "fisher_samples": 1024,
    "device": "auto",
    "backend": "auto",
    "graphs": True,
}

TUNED_GRAYSCALE = SHARED_DEFAULTS | {
    "encoder": "pixels",
    "size": 28,
    "channels": 1,
    "backbone": "conv3",  # more accurate than dcgan, in two thirds of the multiplications
    "normalise": True,
    "width": 16,  # on a CPU, more steps gain more than more width
    "generator_width": 8,
    "latent": 48,  # enough principal components for a digit
    "steps": 320,  # half as many do for digits, but cost a point on clothes
    "batch": 64,  # as in the authors' configurations
    "critic_steps": 1,  # reconstruction dominates, so the critic need not be accurate
    "critic_batch": 4,  # the critic is the costly part of a step
    "lr": 3e-3,
    "generator_lr": 1e-2,  # it can be high where reconstruction dominates
    "critic_weight": 0.01,  # the critic disturbs the backbone that it shares with D'
    "momentum": 0.9,
    "decay": 0.8,
    "sparsity": 8.0,  # against a reconstruction weight of 300. A smaller G is faster, and no worse.
    "label_weight": 0.01,
    "replay": 250_000,
    "bf16": False,  # layers this small gain nothing from it
    "aux_strength": 10.0,  # more costs accuracy on the new classes
    "classifier_strength": 10.0,
    "reconstruction": 300.0,
    "redraws": 7,  # each takes under half as long as a step with D
    "modes": 128,  # one for each style of a digit
    "shrinkage": 4.0,  # it also keeps samples away from a small cluster's own images
    "rarity": 2.0,
    "closing": 2.0,
    "closing_classes": 10,  # few classes are separated in few steps
    "critic_pace": 0.15,  # their batches are small until then
    "augment": 0.6,
    "noise": 0.5,
    "smoothing": 0.1,  # generated classes are too easy to separate without it
    "label_share": 0.9,  # with none, C can only copy D'
}

TUNED_COLOR = SHARED_DEFAULTS | {
    "encoder": "pixels",
    "size": 32,
    "channels": 3,
    "backbone": "resnet6",  # six points over dcgan in joint training
    "normalise": True,
    "width": 24,
    "generator_width": 16,
    "latent": 192,  # with fewer components, photographs lose the detail that separates classes
    "steps": 800,
    "batch": 64,
    "critic_steps": 1,
    "critic_batch": 4,
    "lr": 4e-3,  # a ResNet tolerates a higher one
    "generator_lr": 8e-3,
    "critic_weight": 0.01,
    "momentum": 0.9,
    "decay": 0.5,
    "sparsity": 3.0,
    "label_weight": 0.01,
    "replay": 100_000,
    "bf16": False,
    "aux_strength": 10.0,
    "classifier_strength": 10.0,
    "reconstruction": 1000.0,
    "modes": 8,
    "closing": 1.25,
    "critic_pace": 0.15,
    "all_generated": True,  # replayed photographs are blurred, so "real" would imply "new"
    "augment": 0.5,
    "noise": 0.3,
    "smoothing": 0.1,
    "label_share": 0.8,
}

TUNED_FEATURES = SHARED_DEFAULTS | {
    "class_images": 6000,  # their features take 63 MB, and suffice to fit 32 Gaussians
    "encoder": "patches",
    "size": 32,
    "channels": 3,
    "backbone": "mlp",
    "normalise": False,
    "width": 512,
    "generator_width": 320,  # over z's size, so that the hidden layer can carry all of z
    "latent": 256,  # more gains nothing on held-out images, and from 312 a class passes 8 MB
    "steps": 20,  # few: G's output layer is solved for, not trained
    "batch": 256,
    "critic_steps": 1,
    "critic_batch": 8,
    "lr": 1e-3,
    "generator_lr": 2e-3,
    "critic_weight": 0.01,
    "momentum": 0.9,
    "decay": 1.0,
    "sparsity": 0.01,
    "label_weight": 0.01,
    "replay": 4096,  # at a time: they are large, and are regenerated as they are used
    "bf16": True,
    "aux_strength": 1.0,  # on held-out images as accurate as no EWC, while 10 is a point worse
    "classifier_strength": 1.0,
    "reconstruction": 1000.0,
    "modes": 32,
    "shrinkage": 20.0,
    "residual_noise": 2.0,  # with less, a long classifier phase overfits G's subspaces
    "closing": 100.0,  # a trade with time: on CIFAR-10, accuracy still rises with it
    "closing_images": 80_000,  # a model of few images has less to learn
    "closing_classes": 10,
    "warm_up": 0.05,  # Adam's first steps, over thousands of inputs, would kill hidden units
    "critic_pace": 0.02,
    "all_generated": True,
    "smoothing": 0.1,
    "label_share": 0.8,
}

PAPER_GRAYSCALE = SHARED_DEFAULTS | {
    "recipe": "paper",
    "encoder": "pixels",
    "size": 28,
    "channels": 1,
    "backbone": "dcgan",
    "normalise": False,  # the critic guides G better without it
    "width": 16,
    "generator_width": 8,
    "latent": 32,
    "steps": 1200,
    "batch": 64,  # as in the authors' configurations
    "critic_steps": 5,  # as in WGAN-GP. With one, G never covers its class.
    "critic_batch": 32,  # as good as 64, in four fifths of the time
    "lr": 4e-3,
    "generator_lr": 2e-3,  # DGMw's published learning rate for MNIST
    "critic_weight": 0.5,  # so D has that learning rate too
    "momentum": 0.9,  # D' is not adversarial
    "decay": 0.5,  # the last step's model is scored, so it must have converged
    "sparsity": 0.1,
    "label_weight": 0.1,
    "replay": 100_000,
    "bf16": True,
    "aux_strength": 10.0,  # more costs accuracy, and less gains none
    "classifier_strength": 10.0,
}

PAPER_COLOR = SHARED_DEFAULTS | {
    "recipe": "paper",
    "encoder": "pixels",
    "size": 32,
    "channels": 3,
    "backbone": "dcgan",
    "normalise": False,
    "width": 32,
    "generator_width": 16,
    "latent": 64,
    "steps": 2200,  # G is the limit, and gains from every step
    "batch": 64,
    "critic_steps": 5,
    "critic_batch": 32,
    "lr": 1e-3,  # the faster D' learns, the sooner it takes "real" to mean "new"
    "generator_lr": 2e-3,
    "critic_weight": 1.0,
    "momentum": 0.5,
    "decay": 0.5,
    "sparsity": 0.1,
    "label_weight": 0.1,
    "replay": 100_000,
    "generated_share": 0.5,  # generated photographs are easy to distinguish from real ones
    "bf16": True,
    "aux_strength": 10.0,
    "classifier_strength": 10.0,
}

RECIPES: dict[tuple[str, str], Table] = {  # by --recipe, and by what G generates
    ("tuned", "grayscale"): TUNED_GRAYSCALE,
    ("tuned", "color"): TUNED_COLOR,
    ("tuned", "features"): TUNED_FEATURES,
    ("paper", "grayscale"): PAPER_GRAYSCALE,
    ("paper", "color"): PAPER_COLOR,
}

DATASET_OVERRIDES: dict[tuple[str, str], Table] = {  # by dataset and --recipe
    ("cifar10", "tuned"): {"mirror": True},
    ("imagenet50", "tuned"): {"mirror": True},
    ("imagenet50", "paper"): {"backbone": "resnet18"},  # as in the paper
}
