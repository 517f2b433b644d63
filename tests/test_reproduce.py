import csv
import socket
import subprocess
import sys

import pytest
from helpers import TINY_FLAGS, build_environment, write_classes

from tmn_ref import reproduce


@pytest.fixture(scope="module")
def build_arguments(tmp_path_factory, mnist):
    root = write_classes(tmp_path_factory.mktemp("data"), {n: mnist[0][n][:40] for n in "012"})
    arguments = f"--datasets folder --data {root} --classes-per-task 2 --device cpu".split()
    arguments += [*TINY_FLAGS, "--critic-steps=1"]
    return lambda name, output_directory, seeds: [
        name,
        f"--out={output_directory}",
        f"--seeds={seeds}",
        *arguments,
    ]


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_every_table_is_made_from_shared_runs(build_arguments, tmp_path):
    reproduce.main(build_arguments("table2", tmp_path, 1))
    assert len({row["row"] for row in read_rows(tmp_path / "table2.csv")}) == 7
    mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("model.pt")}
    for name in "table1", "table3", "table4", "table5", "figure3":
        reproduce.main(build_arguments(name, tmp_path, 1))
        assert all(row["mean"] for row in read_rows(tmp_path / f"{name}.csv"))
        assert "| --- |" in (tmp_path / f"{name}.md").read_text(encoding="utf-8")
    assert len(mtimes) == 7 and all(path.stat().st_mtime_ns == t for path, t in mtimes.items())
    assert len({row["column"] for row in read_rows(tmp_path / "table3.csv")}) == 4
    assert (tmp_path / "figure3.png").exists()


def test_a_failed_run_does_not_stop_the_others(build_arguments, tmp_path):
    (broken := tmp_path / "folder/tmn/seed0").mkdir(parents=True)
    (broken / "model.pt").write_text("corrupt")
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        reproduce.main(build_arguments("table5", tmp_path, 2))
    assert {row["n"] for row in read_rows(tmp_path / "table5.csv")} == {"1"}
    assert "corrupt" in (tmp_path / "table5.md").read_text(encoding="utf-8")


def test_two_ranks_give_the_same_table_even_after_losing_one(build_arguments, tmp_path):
    def start_ranks():
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
        command = [
            sys.executable,
            "-m",
            "tmn_ref.reproduce",
            *build_arguments("table5", tmp_path / "two", 6),
        ]
        return [
            subprocess.Popen(
                command,
                env=build_environment(RANK=rank, **shared),
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in "01"
        ]

    surviving_rank, killed_rank = start_ranks()
    assert any(line.startswith("done") for line in killed_rank.stderr)
    killed_rank.kill()
    assert surviving_rank.wait(120) != 0 and killed_rank.wait() != 0
    assert [rank.wait(120) for rank in start_ranks()] == [0, 0]
    reproduce.main(build_arguments("table5", tmp_path / "one", 6))
    assert read_rows(tmp_path / "two/table5.csv") == read_rows(tmp_path / "one/table5.csv")


def test_a_flag_that_a_variant_sets_is_rejected(build_arguments, tmp_path):
    with pytest.raises(ValueError, match="--method"):
        reproduce.main([*build_arguments("table2", tmp_path, 1), "--method", "dgmw"])


def test_the_papers_recipe_is_the_default(build_arguments, tmp_path):
    for name, extra_arguments in ("paper", []), ("tuned", ["--recipe", "tuned"]):
        reproduce.main([*build_arguments("table5", tmp_path / name, 1), *extra_arguments])
        assert f"{name} recipe" in (tmp_path / name / "table5.md").read_text(encoding="utf-8")


def test_other_settings_are_rejected_before_any_training(build_arguments, tmp_path):
    reproduce.main(build_arguments("table5", tmp_path, 1))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.raises(ValueError, match=r"steps \(was 4, now 5\)"):
        reproduce.main([*build_arguments("table2", tmp_path, 2), "--steps=5"])
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
