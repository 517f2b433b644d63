"""timm's encoders, with a tiny model of random weights in a directory."""

import csv
import io
import sys

import numpy as np
import pytest
import timm
import torch
from helpers import TINY_FLAGS, InspectableTMN, make_stripes, make_tiny_model, write_classes
from PIL import Image

from tmn_ref import Config, encoders, predict, train


def save_model(directory, seed=0, architecture="test_resnet", model_arguments=None, **data_config):
    torch.manual_seed(seed)
    model = timm.create_model(architecture, **model_arguments or {})
    model.pretrained_cfg |= data_config
    timm.models.save_for_hf(model, directory, model_args=model_arguments, safe_serialization=True)
    return f"local-dir:{directory}"


def learn_two_classes(encoder):
    model = make_tiny_model(encoder=encoder, width=32, device="cpu")
    model.learn(np.concatenate([make_stripes("-", 9), make_stripes("|", 9)]), [0] * 9 + [1] * 9)
    return model


def test_a_run_reports_its_encoder_and_rejects_other_weights(tmp_path, capsys):
    encoder = save_model(tmp_path / "weights", seed=0)
    data = write_classes(
        tmp_path / "data", {"a": make_stripes("-", 20), "b": make_stripes("|", 20)}
    )
    command = f"folder --data {data} --out {tmp_path / 'run'} --encoder {encoder} --resume".split()
    command += ["--steps=4", "--width=32", "--latent=8", "--classes-per-task=1", "--mirror"]
    train.main([*command, "--tasks=1"])
    train.main(command)
    assert f"replaying {encoder} features" in capsys.readouterr().out

    model = InspectableTMN.load(tmp_path / "run")
    assert set(model.get_state()["encoder"]["tensors"]) == {"center", "scale"}
    predict.main([str(tmp_path / "run"), str(data / "a/0.png")])
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    from_array = model.predict_proba(make_stripes("-", 20)[:1])
    assert float(row["confidence"]) == pytest.approx(from_array.max(), abs=1e-4)

    save_model(tmp_path / "weights", seed=1)
    with pytest.raises(ValueError, match="other weights"):
        InspectableTMN.load(tmp_path / "run")


@pytest.mark.parametrize(
    "data_config",
    [{}, {"crop_mode": "squash", "crop_pct": 0.8}, {"interpolation": "bilinear", "crop_pct": 1.0}],
)
def test_every_interface_preprocesses_as_timm_does(tmp_path, data_config):
    model = learn_two_classes(save_model(tmp_path, **data_config))
    timm_config = timm.data.resolve_model_data_config(model.encoder.network.model)
    transform = timm.data.create_transform(**timm_config, normalize=False)
    module, rng = model.module(), np.random.default_rng(0)
    for shape in (160, 160), (97, 403), (351, 200), (20, 31):
        image = rng.integers(256, size=(*shape, 3), dtype=np.uint8)
        expected = transform(Image.fromarray(image)).movedim(0, 2).numpy().astype(int)
        np.testing.assert_allclose(
            model.encoder.transform(Image.fromarray(image)), expected, atol=2
        )
        np.testing.assert_allclose(
            module.resize_and_convert(torch.tensor(image)[None])[0], expected, atol=2
        )
        from_pil = model.predict_proba([Image.fromarray(image)])
        np.testing.assert_array_equal(model.predict_proba(image[None]), from_pil)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop_mode": "border"}, "crop_mode='border'"),
        ({"crop_pct": 1.15}, "crop_pct=1.15"),
        ({"input_size": (3, 160, 128)}, "input_size="),
        (
            {"architecture": "test_vit", "model_arguments": {"global_pool": ""}},
            "must give a vector",
        ),
    ],
)
def test_an_unsupported_timm_model_is_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        learn_two_classes(save_model(tmp_path, **options))


def test_weights_can_move_and_their_checksum_decides(tmp_path, capsys):
    model, images = learn_two_classes(save_model(tmp_path / "old")), make_stripes("-", 2)
    model.save(tmp_path / "model.pt")
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(ValueError, match="--encoder local-dir:"):
        InspectableTMN.load(tmp_path)
    moved = InspectableTMN.load(tmp_path, "cpu", encoder=f"local-dir:{tmp_path / 'new'}")
    np.testing.assert_array_equal(moved.predict_proba(images), model.predict_proba(images))
    data = write_classes(tmp_path / "data", {"0": images})
    predict.main([str(tmp_path), str(data), "--encoder", moved.config.encoder])
    assert len(capsys.readouterr().out.splitlines()) == 3
    with pytest.raises(ValueError, match="other weights"):
        InspectableTMN.load(tmp_path, encoder=save_model(tmp_path / "other", seed=1))
    with pytest.raises(ValueError, match="cannot change to 'patches'"):
        InspectableTMN.load(tmp_path, encoder="patches")


@pytest.mark.parametrize("name", ["test_resnet", "timm/test_resnet.r160_in1k", "someone/model"])
def test_a_saved_model_keeps_its_hub_revision(tmp_path, monkeypatch, name):
    revisions = {"main": "a" * 40}
    for seed, commit in enumerate("ab"):
        save_model(tmp_path / (commit * 40), seed)

    def download_file(repo_id, filename, revision=None, **options):
        return str(tmp_path / (revision or revisions["main"]) / filename)

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download_file)
    monkeypatch.setattr("tmn_ref.encoders.try_to_load_from_cache", download_file)
    model, images = learn_two_classes(name), make_stripes("-", 2)
    revisions["main"] = "b" * 40
    loaded = InspectableTMN.from_state(model.get_state(), device="cpu")
    np.testing.assert_array_equal(loaded.predict_proba(images), model.predict_proba(images))


def test_what_is_missing_is_named_before_any_work(tmp_path, monkeypatch):
    def learn(encoder):
        InspectableTMN(Config(encoder=encoder)).learn(make_stripes("-", 5), [0] * 5)

    with pytest.raises(ValueError, match="or a timm model, got 'dino'"):
        learn("dino")
    with pytest.raises(ValueError, match="could not load the weights"):
        learn(f"local-dir:{tmp_path}")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ValueError, match=r"needs timm: pip install"):
        train.main(["mnist", "--encoder", "dinov2", "--out", str(tmp_path / "run")])
    assert not (tmp_path / "run").exists()


def test_a_run_resumes_with_the_preprocessing_of_its_release(tmp_path, monkeypatch):
    data = write_classes(tmp_path / "data", {"a": make_stripes("-", 9), "b": make_stripes("|", 9)})
    command = f"folder --data {data} --out {tmp_path / 'run'} --classes-per-task=1 --resume".split()
    command += ["--encoder", save_model(tmp_path / "weights"), *TINY_FLAGS]
    build_transform = encoders.build_timm_transform
    with monkeypatch.context() as patch:
        patch.setattr(
            encoders, "build_timm_transform", lambda *a: build_transform(*a[:3], "unrounded")
        )
        train.main([*command, "--tasks=1"])
    train.main(command)
    model = InspectableTMN.load(tmp_path / "run")
    assert (model.classes, model.encoder.transform.crop_mode) == (["a", "b"], "unrounded")
