import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest
from bitfold.cluster import run_batch

PROGRAM = Path(sys.executable).with_name("bitfold")
ROOT = Path(__file__).resolve().parents[2]
# A metric that holds its job at the file `hold`, so that a test can strike while that job is under way.
HELD = "echo $PPID > held.tmp; mv held.tmp held; for i in $(seq 600); do [ -e hold ] && sleep 0.1; done; echo 1 #"


@pytest.fixture
def make_zoo(model, data, tmp_path):
    """Ten jobs. The third has a broken model, and the sixth can be held."""

    def make(name):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "broken.onnx").write_bytes(model.read_bytes()[:5000])
        jobs = [{"output": f"out/{i}.bfm", "bits": 4 + i // 2, "mode": ("static", "hybrid")[i % 2]} for i in range(10)]
        jobs[2]["model"] = "broken.onnx"
        jobs[5].update({"metric-command": HELD, "min-metric": 0})
        defaults = {"model": str(model), "calibration": str(data / "calibration.npy"), "effort": "fast"}
        (folder / "zoo.json").write_text(json.dumps({"defaults": defaults, "jobs": jobs, "report": "summary.json"}))
        return folder

    return make


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.05)


def models(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir()}


def summary(folder):
    return json.loads((folder / "summary.json").read_text())["jobs"]


def start(folder):
    return subprocess.Popen([PROGRAM, "batch", folder / "zoo.json", "--quiet"], stdout=subprocess.PIPE, text=True)


def test_a_killed_batch_resumes(make_zoo):
    folder = make_zoo("zoo")
    (folder / "hold").touch()
    with start(folder) as first:
        wait_for(folder / "held")
        first.kill()
    (folder / "hold").unlink()
    assert len(models(folder)) == 4

    second = start(folder)
    assert "broken.onnx" in second.communicate()[0]
    assert second.returncode == 2
    assert len(models(folder)) == 9
    assert [i for i, job in enumerate(summary(folder)) if job["unchanged"]] == [0, 1, 3, 4]


def test_a_job_that_dies_does_not_stop_the_rest(make_zoo):
    folder = make_zoo("zoo")
    (folder / "hold").touch()
    batch = start(folder)
    wait_for(folder / "held")
    (job,) = Path(f"/proc/{batch.pid}/task/{batch.pid}/children").read_text().split()
    os.kill(int(job), signal.SIGKILL)
    (folder / "hold").unlink()
    batch.communicate()
    assert batch.returncode == 3
    assert "signal" in summary(folder)[5]["message"]
    assert len(models(folder)) == 8


@pytest.mark.parametrize("kill_one", [False, True])
def test_two_dask_workers_give_the_same_bytes(make_zoo, kill_one):
    from distributed import Client, LocalCluster

    local, shared = make_zoo("local"), make_zoo("shared")
    start(local).communicate()
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 2, "threads_per_worker": 1}
    with LocalCluster(**options) as cluster, Client(cluster) as client, ThreadPoolExecutor(1) as pool:
        workers = set(client.run(os.getpid).values())
        if kill_one:
            (shared / "hold").touch()
        code = pool.submit(run_batch, shared / "zoo.json", cluster.scheduler_address)
        if kill_one:
            wait_for(shared / "held")
            process = int((shared / "held").read_text())
            while process not in workers:
                process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
            os.kill(process, signal.SIGKILL)
            (shared / "hold").unlink()
        assert code.result(timeout=300) == 2
    assert len(models(shared)) == 9
    assert models(shared) == models(local)
    assert [job["result"] for job in summary(shared)] == [job["result"] for job in summary(local)]


def test_the_example_follows_the_schema():
    schema = json.loads((ROOT / "schemas/manifest.schema.json").read_text())
    jsonschema.validate(json.loads((ROOT / "examples/batch/manifest.json").read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"jobs": [{"command": "run"}]}, schema)
