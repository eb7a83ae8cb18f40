"""Files that commit 9c139a8 wrote must keep working. Only documented names and commands are used here.

A failure means that users' stores, samples or files would break: fix the code, and never regenerate `v1/`.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from golden_cases import (
    GOLDEN_DIRECTORY,
    ROOT_PLACEHOLDER,
    RUNS,
    build_batch_prompts,
    draw_images,
    pin_library_versions,
    run_case,
)

from vpreid_tasks.backend import Work
from vpreid_tasks.models import create_backend

OUTCOME_FIELDS = ("query", "gallery_size", "ties", "ranked", "scores", "candidates", "asked")


@pytest.fixture
def root(tmp_path, monkeypatch):
    shutil.copytree(GOLDEN_DIRECTORY, tmp_path, dirs_exist_ok=True)
    for path in [*tmp_path.glob("tasks/*"), *tmp_path.glob("records/*")]:
        path.write_text(path.read_text().replace(ROOT_PLACEHOLDER, str(tmp_path)))
    for path in tmp_path.glob("cache/jobs/*/*"):
        os.utime(path)  # Job files expire by modification time.
    draw_images(tmp_path)
    monkeypatch.setenv("VPREID_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("VPREID_DATA", str(tmp_path / "data"))
    for name in ("OPENAI_BASE_URL", "GOOGLE_GEMINI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("gc.collect", lambda: 0)  # lmms-eval's collections take longer than these runs.
    return tmp_path


def run_command(*arguments):
    command = [sys.executable, "-c", "from vpreid_tasks.cli import main; main()", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def count_results(root):
    with closing(sqlite3.connect(root / "cache" / "scores.sqlite")) as database:
        return database.execute("SELECT count(*) FROM results").fetchone()[0]


@pytest.mark.parametrize("name", RUNS)
def test_stored_results_are_reused_and_samples_are_unchanged(root, monkeypatch, name):
    import lmms_eval.evaluator  # noqa: F401  It must be imported before the vllm stub exists.

    pin_library_versions(monkeypatch, root / "stubs")
    for name_of_key in ("OPENAI_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.delenv(name_of_key, raising=False)  # With no key and no weights, only a mock can compute.
    result_count = count_results(root)
    actual = json.loads(run_case(name, root).read_text())
    expected = json.loads((root / "records" / f"{name}.vpreid.json").read_text())

    assert count_results(root) == result_count
    assert actual["model"]["settings"] == expected["model"]["settings"]
    for actual_task, expected_task in zip(actual["tasks"], expected["tasks"], strict=True):
        for field in ("task", "fingerprint", "prompt_digest"):
            assert actual_task[field] == expected_task[field]
        for metric, estimate in expected_task["metrics"].items():
            assert actual_task["metrics"][metric]["value"] == pytest.approx(estimate["value"])
        for actual_outcome, outcome in zip(actual_task["outcomes"], expected_task["outcomes"], strict=True):
            for field in set(OUTCOME_FIELDS) & set(outcome) - {"query"}:
                assert actual_outcome[field] == outcome[field]
            assert outcome["query"].items() <= actual_outcome["query"].items()


def test_requests_in_a_batch_job_are_not_paid_for_again(root):
    prompts = build_batch_prompts(root)
    backend = create_backend("vpreid_openai", {"model": "gpt-4o", "batch": True})
    assert backend.forecast(Work("score", prompts, len(prompts)))["tokens"] == 0
    assert backend.forecast(Work("score", [("Another prompt",)], 1))["tokens"] > 0


def test_run_record_opens(root):
    run_command("report", root / "records" / "mock.vpreid.json", "--out", root / "report.html")
    page = (root / "report.html").read_text()
    assert all(task in page for task in RUNS["mock"][2])


def test_result_file_keeps_its_name(root):
    run_command("submit", root / "records" / "openai.vpreid.json", "--to", root / "submitted", "--card", "gpt-4o")
    expected_names = [path.name for path in (root / "results").rglob("*.json")]
    assert [path.name for path in (root / "submitted").rglob("*.json")] == expected_names


def test_result_file_and_site_manifest_open(root):
    site = root / "site"
    for name in json.loads((site / ".vpreid-site.json").read_text())["files"]:
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text("stale")
    run_command("leaderboard", "build", root / "results", "--no-public", "--out", site)
    contents = [path.read_bytes() for path in site.rglob("*") if path.is_file()]
    assert b"stale" not in contents
    assert any(b"gpt-4o" in content and b"small" in content for content in contents)
