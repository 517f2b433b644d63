import pytest
import torch
from helpers import InspectableTMN, make_tiny_model


class ExecOnUnpickle:
    def __reduce__(self):
        return exec, ("raise SystemExit('the checkpoint ran code')",)


def test_corrupt_newer_and_foreign_checkpoints_are_rejected(get_digits, tmp_path):
    model, path = make_tiny_model(), tmp_path / "model.pt"
    model.learn(*get_digits("0"))
    model.save(path)
    original = path.read_bytes()
    weights = model.get_state()["networks"]["aux"]["backbone.conv3.bias"]
    flipped = original.replace(weights.numpy().tobytes(), (weights + 1).numpy().tobytes())
    for content in original[:-100], flipped, b"":
        path.write_bytes(content)
        with pytest.raises(ValueError, match="corrupt"):
            InspectableTMN.load(path)
    for state, message in (
        ({"format": 4}, "newer"),
        ({"format": 1, "x": ExecOnUnpickle()}, "not a tmn_ref"),
    ):
        torch.save(state, path)
        with pytest.raises(ValueError, match=message):
            InspectableTMN.load(path)
