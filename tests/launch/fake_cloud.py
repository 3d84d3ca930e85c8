"""Stands in for gcloud, uv and a worker's Python: `fake_cloud.py PROGRAM ARGUMENT...`.

All lives under $FAKE_CLOUD: resource.json is the queued resource, vm0/ and vm1/ are the workers'
homes, bucket/ is gs://, and calls.jsonl lists the gcloud commands. Remote commands really run.
"""

import contextlib
import fcntl
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time

ROOT = pathlib.Path(os.environ.get("FAKE_CLOUD", ""))
QUEUE = ["CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"]
WORKERS = 2


def local(text):
    return text.replace("gs://", f"{ROOT}/bucket/")


def end_vms(root):
    """Kills every process that was started on this fake's workers, and wipes their disks."""
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            on_a_worker = process.environ().get("FAKE_VM", "").startswith(f"{root}/vm")
            if on_a_worker and process.pid != os.getpid():
                process.kill()
    for home in root.glob("vm*"):
        shutil.rmtree(home, ignore_errors=True)


@contextlib.contextmanager
def resource(root):
    """Yields the resource's states (the first is current), node and initiator, for changing."""
    with open(root / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        path = root / "resource.json"
        found = json.loads(path.read_text()) if path.exists() else {"states": []}
        yield found
        path.write_text(json.dumps(found))


def queued_resources(verb, flags):
    with resource(ROOT) as found:
        states = found["states"]
        if verb == "create":
            assert not states, "ALREADY_EXISTS"
            queue = ["ACCEPTED", "FAILED"] if (ROOT / "no_quota").exists() else QUEUE
            found.update(states=queue, node=flags["node-id"], initiator="SERVICE")
        elif not states or flags["zone"] == "elsewhere":
            sys.exit("ERROR: NOT_FOUND: Resource was not found")
        elif verb == "describe":
            state = {"state": states[0], "stateInitiator": found["initiator"]}
            if states[0] == "FAILED":
                state["failedData"] = {"error": {"message": "Quota exceeded"}}
            print(json.dumps({"state": state, "tpu": {"nodeSpec": [{"nodeId": found["node"]}]}}))
            if len(states) > 1 or states == ["DELETING"]:
                states.pop(0)
        elif states[0] in ("CREATING", "PROVISIONING") or "force" not in flags:
            sys.exit(f"ERROR: DeleteQueuedResource is not supported when state is {states[0]}")
        else:
            live = ["SUSPENDING"] * (states[0] == "ACTIVE")
            found.update(states=[*live, "DELETING"], initiator="USER")
            end_vms(ROOT)


def tpu_vm(verb, words, flags):
    with resource(ROOT) as found:
        node = words[-1].partition(":")[0]
        if found["states"][:1] != ["ACTIVE"] or node != found["node"] or (ROOT / "no_ssh").exists():
            sys.exit("ERROR: could not connect")
    assert flags["worker"] == "all"
    failed = False
    for worker in range(WORKERS):
        home = ROOT / f"vm{worker}"
        home.mkdir(exist_ok=True)
        if verb == "scp":
            shutil.copy(words[0], home / words[1].partition(":")[2])
            continue
        env = {**os.environ, "FAKE_VM": str(home)}
        for _ in range(2):  # As after a dropped connection, gcloud runs the command again.
            done = subprocess.run(
                ["bash", "-c", flags["command"]], cwd=home, env=env, capture_output=True
            )
        sys.stdout.buffer.write(done.stdout)
        sys.stderr.buffer.write(done.stderr)
        failed |= bool(done.returncode)
    sys.exit(failed)


def storage(verb, words):
    path = pathlib.Path(local(words[-1]))
    if verb == "cp":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(sys.stdin.read() if words[0] == "-" else pathlib.Path(words[0]).read_text())
        return
    matches = sorted(path.parent.glob(path.name))
    if not matches:
        sys.exit("ERROR: The following URLs matched no objects or files")
    print("".join(match.read_text() for match in matches), end="")


def gcloud(arguments):
    with open(ROOT / "calls.jsonl", "a") as calls:
        calls.write(json.dumps(arguments) + "\n")
    words = [word for word in arguments if not word.startswith("--")]
    flags = dict(word[2:].partition("=")[::2] for word in arguments if word.startswith("--"))
    if words[0] == "storage":
        return storage(words[1], words[2:])
    assert words[:2] == ["compute", "tpus"] and flags["zone"] and flags["project"]
    if words[2] == "queued-resources":
        return queued_resources(words[3], flags)
    tpu_vm(words[3], words[4:], flags)


def uv(arguments):
    if arguments[0] == "venv":
        pathlib.Path("venv/bin").mkdir(parents=True)
        shutil.copy(ROOT / "bin/worker_python", "venv/bin/python")
    elif (ROOT / "no_install").exists():
        sys.exit("No solution found when resolving dependencies")
    else:
        assert "jax[tpu]" in pathlib.Path(arguments[arguments.index("-r") + 1]).read_text()


def worker_python(arguments):
    """Trains for real if `port` exists. Otherwise waits for `exit`, and exits as that says."""
    worker = int(os.environ["FAKE_VM"][-1])
    with open(ROOT / "starts.jsonl", "a") as starts:
        starts.write(json.dumps([worker, arguments]) + "\n")
    if (ROOT / "port").exists():
        arguments.remove("--distributed")  # Nothing may probe for a cluster.
        cluster = f"--coordinator=127.0.0.1:{(ROOT / 'port').read_text()} --process_id={worker}"
        real = [*map(local, arguments), *cluster.split(), f"--num_processes={WORKERS}"]
        os.execv(sys.executable, [sys.executable, *real])
    signal.signal(signal.SIGTERM, lambda *_: ((ROOT / f"saved{worker}").touch(), sys.exit(143)))
    print("step 1/2: pretending", flush=True)
    while not (ROOT / "exit").exists():
        time.sleep(0.02)
    sys.exit(int((ROOT / "exit").read_text()))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2:])
