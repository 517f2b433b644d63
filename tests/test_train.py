"""The train and predict commands, as a user calls them."""

import csv
import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock
from helpers import (
    TINY_FLAGS,
    InspectableTMN,
    assert_state_equal,
    build_environment,
    make_tiny_model,
    run_python,
    write_classes,
)
from PIL import Image

from tmn_ref import TMN, Config, predict, train
from tmn_ref.checkpoint import read_checkpoint, write_checkpoint
from tmn_ref.runs.directory import RUN_FILE_NAMES


def build_arguments(data, output_directory, *extra_arguments):
    arguments = [
        "folder",
        "--data",
        data,
        "--out",
        output_directory,
        "--classes-per-task",
        1,
        "--device",
        "cpu",
    ]
    return [str(word) for word in (*arguments, *TINY_FLAGS, *extra_arguments)]


def read_outputs(output_directory):
    """All that a run stored, but for its times."""
    state = torch.load(output_directory / "model.pt", weights_only=True)
    results = json.loads((output_directory / "results.json").read_text())
    assert results == state.pop("run")["results"]
    return state, [row | {"seconds": 0} for row in results["tasks"]]


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory, mnist):
    classes = {"=zero": "0", "one $x^$": "1", "二": "2", "três": "3"}
    images = {name: mnist[0][digit][:30] for name, digit in classes.items()}
    return write_classes(tmp_path_factory.mktemp("dataset_directory"), images)


@pytest.fixture(scope="module")
def reference_run(dataset_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    train.main(build_arguments(dataset_directory, output_directory))
    return output_directory


def test_mnist_runs_without_triton_and_pipes_cleanly(tmp_path):
    hide = "import sys, runpy; sys.modules['triton'] = None; "
    script = hide + "runpy.run_module('tmn_ref.train', run_name='__main__')"
    result = run_python(
        "-c", script, "mnist", "--tasks", 5, "--out", tmp_path, "--device=cpu", *TINY_FLAGS
    )
    assert (result.returncode, result.stderr) == (0, "")
    plan, *lines = result.stdout.splitlines()
    assert plan == "5 tasks with the pixels encoder, on cpu, with the numba backend"
    assert [line.split()[0] for line in lines] == ["task"] * 5 + ["A5", "Average", "The"]
    assert "98.80" in result.stdout
    assert {path.name for path in tmp_path.glob("[!.]*")} == {*RUN_FILE_NAMES} - {"features.png"}
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["environment"]["backend"] == "numba"
    rows = results["tasks"]
    assert [len(row["task_accuracies"]) for row in rows] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mnist --stepz 3", "--stepz"),
        ("mnist --steps 0", "steps must be positive"),
        ("emnist", "emnist"),
        ("mnist --device cuda", "no CUDA GPU"),
    ],
)
def test_an_invalid_command_prints_one_line(tmp_path, arguments, message):
    output_directory = tmp_path / "run"
    result = run_python(
        "-m",
        "tmn_ref.train",
        *arguments.split(),
        "--out",
        output_directory,
        CUDA_VISIBLE_DEVICES="",
    )
    assert result.returncode and message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not output_directory.exists()


def test_a_run_is_never_overwritten(dataset_directory, reference_run, tmp_path):
    before = (reference_run / "model.pt").read_bytes()
    with pytest.raises(ValueError, match="already holds"):
        train.main(build_arguments(dataset_directory, reference_run))
    with pytest.raises(ValueError, match=r"seed \(was 0, now 1\)"):
        train.main(build_arguments(dataset_directory, reference_run, "--resume", "--seed", 1))
    with pytest.raises(ValueError, match="inside --data"):
        train.main(build_arguments(dataset_directory, dataset_directory / "runs"))
    changed = shutil.copytree(dataset_directory, tmp_path / "data")
    (changed / "二/3.png").unlink()
    with pytest.raises(ValueError, match="training images of 二"):
        train.main(build_arguments(changed, reference_run, "--resume"))
    assert (reference_run / "model.pt").read_bytes() == before


def test_a_second_process_cannot_train_in_the_same_directory(dataset_directory, tmp_path):
    with FileLock(tmp_path / ".lock"):
        result = run_python(
            "-m", "tmn_ref.train", *build_arguments(dataset_directory, tmp_path, "--resume")
        )
    assert "another process is training" in result.stderr and not (tmp_path / "model.pt").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_a_killed_run_resumes_bit_for_bit(dataset_directory, reference_run, tmp_path, signal_name):
    command = [
        sys.executable,
        "-m",
        "tmn_ref.train",
        *build_arguments(dataset_directory, tmp_path, "--resume"),
    ]
    with subprocess.Popen(
        command,
        env=build_environment(),
        preexec_fn=lambda: signal.signal(2, signal.default_int_handler),
    ) as process:
        while process.poll() is None and not (tmp_path / "model.pt").exists():
            time.sleep(0.005)
        process.send_signal(getattr(signal, signal_name))
    assert process.returncode in (-signal.SIGKILL, 130)
    train.main(build_arguments(dataset_directory, tmp_path, "--resume"))
    assert_state_equal(read_outputs(tmp_path), read_outputs(reference_run))


@pytest.mark.parametrize("writes", [0, 4, 5, 8])  # each task writes model.pt, then results.json
def test_a_full_disk_loses_nothing(dataset_directory, reference_run, tmp_path, monkeypatch, writes):
    remaining_writes = iter(range(writes))

    def fsync(_):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fsync)
        train.main(build_arguments(dataset_directory, tmp_path))
    train.main(build_arguments(dataset_directory, tmp_path, "--resume"))
    assert_state_equal(read_outputs(tmp_path), read_outputs(reference_run))
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {*RUN_FILE_NAMES} - {
        "features.png"
    }


def test_new_classes_join_a_run_without_its_data(dataset_directory, reference_run, tmp_path, mnist):
    new_classes = write_classes(
        tmp_path / "new_classes", {name: mnist[0][name][:20] for name in "45"}
    )
    later = ["folder", "--init", str(reference_run), "--out", str(tmp_path / "b"), "--data"]
    with pytest.raises(ValueError, match="width=4, which cannot change"):
        train.main([*later, str(new_classes), "--width", "8"])
    train.main([*later, str(new_classes)])
    old, (row,) = TMN.load(reference_run).classes, read_outputs(tmp_path / "b")[1]
    assert TMN.load(tmp_path / "b").classes == [*old, "4", "5"]
    assert row["not_evaluated"] == old and row["task_accuracies"][:4] == [None] * 4


def test_predict_writes_text_cells_and_names_what_it_cannot_read(
    dataset_directory, reference_run, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(dataset_directory, tmp_path / "photos"))
    (tmp_path / "photos/=zero/broken.heic").write_text("?")
    with pytest.raises(SystemExit, match="1"):
        predict.main([str(reference_run), "=zero", "二/0.png"])
    output = capsys.readouterr()
    header, *rows = csv.reader(io.StringIO(output.out))
    assert header == ["path", "label", "confidence"] and len(rows) == 31
    assert rows[0][0] == "'=zero/0.png" and "broken.heic" in output.err
    assert {row[1] for row in rows} <= {"'=zero", "one $x^$", "二", "três"}
    assert predict.escape_formula("a;=1") == "a;'=1"


def test_help_opens_with_ten_flags_and_shows_real_defaults_without_torch():
    script = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('tmn_ref.train', "
    result = run_python("-c", script + "run_name='__main__')", "--help", COLUMNS="300")
    first = result.stdout.split("most runs need:")[1].split("\n\n")[0]
    assert sum(line.startswith("  --") for line in first.splitlines()) == 10
    assert f"(default: {Config().resolve(1, 28, 28).steps};" in first


def test_predict_loads_no_compiler(dataset_directory, reference_run):
    script = f"""
import sys
from tmn_ref import predict
predict.main([{str(reference_run)!r}, {str(dataset_directory / "二")!r}])
assert not {{"numba", "triton", "tmn_ref.kernels.backend"}} & sys.modules.keys()
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


def test_init_needs_a_finished_run_but_not_its_figures(
    dataset_directory, reference_run, tmp_path, mnist
):
    new_classes = write_classes(tmp_path / "new_classes", {"4": mnist[0]["4"][:20]})
    bare = shutil.copytree(reference_run, tmp_path / "bare", ignore=shutil.ignore_patterns("*.png"))
    train.main(build_arguments(new_classes, tmp_path / "b", "--init", bare))
    state = read_checkpoint(bare)
    state["run"]["planned_task_count"] += 1
    write_checkpoint(bare / "model.pt", state)
    with pytest.raises(ValueError, match="not finished"):
        train.main(build_arguments(new_classes, tmp_path / "c", "--init", bare))


def test_init_takes_a_model_with_int_labels(get_digits, tmp_path, mnist, capsys):
    model = make_tiny_model()
    model.learn(get_digits("3", count=20)[0], [3] * 20)
    model.save(tmp_path / "ints.pt")
    with pytest.raises(ValueError, match="it has 3$"):
        model.sample("3", 1)
    new_classes = write_classes(tmp_path / "new_classes", {"4": mnist[0]["4"][:20]})
    train.main(build_arguments(new_classes, tmp_path / "b", "--init", tmp_path / "ints.pt"))
    assert TMN.load(tmp_path / "b").classes == ["3", "4"]
    assert "covers 1 of 2 classes, from 2 test images" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform == "win32", reason="no such file names")
def test_predict_quotes_carriage_returns_and_ignores_a_broken_pipe(
    dataset_directory, reference_run, tmp_path
):
    shutil.copy(dataset_directory / "二/0.png", tmp_path / "a\rb.png")
    command = [sys.executable, "-m", "tmn_ref.predict", str(reference_run), str(tmp_path)]
    output = subprocess.run(command, env=build_environment(), capture_output=True).stdout.decode()
    assert len(list(csv.reader(io.StringIO(output, newline="")))) == 2
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=build_environment(), **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_predict_lists_the_top_labels_and_blanks_those_under_the_threshold(
    dataset_directory, reference_run, capsys
):
    path, model = dataset_directory / "二/0.png", InspectableTMN.load(reference_run)
    (probabilities,) = model.predict_proba([Image.open(path)])
    first, second = (-probabilities).argsort()[:2]
    threshold = (probabilities[first] + probabilities[second]) / 2
    predict.main([str(reference_run), str(path), "--top-k=9", f"--min-confidence={threshold}"])
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["label"].lstrip("'"), row["label_2"]) == (model.classes[first], "")
    assert row["confidence_2"] == f"{probabilities[second]:.4f}" and len(row) == 1 + 2 * 4
