from setuptools import find_packages, setup

setup(
    name="tmn_ref",
    version="0.3.0",
    description="Triple Memory Networks: continual learning by generative replay",
    license="MIT",
    python_requires=">=3.15",
    # A top-level package named `kernels` would overwrite Hugging Face's.
    packages=[*find_packages(include=["tmn_ref", "tmn_ref.*"]), "tmn_ref.data.mnist"],
    package_dir={"tmn_ref.kernels": "kernels"},
    package_data={"tmn_ref": ["py.typed"], "tmn_ref.data.mnist": ["*.gz", "README.md"]},
    install_requires=[
        "torch>=2.16",
        "torchvision>=0.29",
        "triton>=3.9; sys_platform == 'linux'",
        "filelock>=4.7",
        "matplotlib>=3.11",
        "numba>=0.68",
        "numpy>=2.5",  # the latest that Numba takes
        "pillow>=13.1",
        "pillow-heif>=1.10",
        "scipy>=1.18",
        "tqdm>=4.70",
    ],
    extras_require={
        "test": [
            "pytest>=9.2",
            "hypothesis>=6.179",
            "timm>=1.1",
            "transformers[torch]>=5.27",
            "onnxscript>=0.7",
        ],
        "pretrained": ["timm>=1.1"],
        "onnx": ["onnxscript>=0.7"],
        "lint": ["ruff>=0.17", "mypy>=2.5"],
        "bench": [
            "opacus>=1.6",
            "backpack-for-pytorch>=1.7",
            "nngeometry>=0.4",
            "timm>=1.1",
            "transformers>=5.27",
        ],
    },
)
