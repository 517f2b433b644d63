import json

import numpy as np
import onnx
import pytest
import torch
from helpers import ROOT, make_stripes, make_tiny_model, run_python
from onnx.reference import ReferenceEvaluator

LOAD = """
import sys, numpy, torch
module = torch.export.load(sys.argv[1]).module()
numpy.save(sys.argv[2], module(torch.from_numpy(numpy.load(sys.argv[2]))).numpy())
assert "tmn_ref" not in sys.modules
"""


@pytest.mark.parametrize("settings", [{"channels": 1}, {"mirror": True, "width": 32}])
def test_an_exported_module_agrees_with_predict_without_tmn_ref(tmp_path, settings):
    model = make_tiny_model(**settings, device="cpu")
    model.learn(np.concatenate([make_stripes("-", 20), make_stripes("/", 20)]), [0] * 20 + [1] * 20)
    images = np.concatenate([make_stripes("-", 4, seed=1), make_stripes("/", 3, seed=1)])
    any_batch = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(
        model.module(), (torch.tensor(images[:2]),), dynamic_shapes=any_batch
    )
    torch.export.save(exported, tmp_path / "model.pt2")
    np.save(tmp_path / "images.npy", images)
    result = run_python("-c", LOAD, tmp_path / "model.pt2", tmp_path / "images.npy")
    assert result.returncode == 0, result.stderr
    expected = model.predict_proba(images)
    np.testing.assert_allclose(np.load(tmp_path / "images.npy"), expected, atol=3e-3)
    assert np.ptp(expected[:, 0]) > 0.03


@pytest.fixture(scope="module", params=["pixels", "patches", "timm"])
def model(request):
    directory = ROOT / "tests/fixtures/format2/timm_weights"
    encoder = f"local-dir:{directory}" if request.param == "timm" else request.param
    model = make_tiny_model(encoder=encoder, width=16, device="cpu")
    model.learn(np.concatenate([make_stripes("-", 9), make_stripes("/", 9)]), ["a"] * 9 + ["é"] * 9)
    return model


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_export_takes_any_size_and_has_the_labels(model, tmp_path, suffix):
    model.export(path := tmp_path / f"model.{suffix}")
    if suffix == "pt2":
        metadata = {"classes": ""}
        module = torch.export.load(path, extra_files=metadata).module()
    else:
        graph = onnx.load(path)
        metadata = {entry.key: entry.value for entry in graph.metadata_props}
        evaluator = ReferenceEvaluator(graph)

        def module(images):
            return evaluator.run(None, {"images": images.numpy()})[0]

    assert json.loads(metadata["classes"]) == model.classes == model.module().classes
    for count, height, width in (1, 32, 32), (2, 17, 48), (1, 40, 9):
        images = make_stripes("/", count, seed=1)[:, :height, :width]
        actual = module(torch.tensor(images))
        np.testing.assert_allclose(actual, model.predict_proba(images), atol=3e-3)


@pytest.mark.parametrize("shape", [(40, 48, 3), (40, 48), (2, 3, 40, 48), (2, 40, 48, 4)])
def test_the_module_rejects_what_is_not_a_batch_of_images(model, shape):
    with pytest.raises(ValueError, match="must be a batch"):
        model.module()(torch.zeros(shape, dtype=torch.uint8))
