"""`emergent-icl launch`: run a job, or show or stop one."""

import contextlib
import dataclasses
import itertools
import json
import pathlib
import re
import shlex
import signal
import tempfile
import textwrap
from collections.abc import Iterator, Sequence

from emergent_icl import cli
from emergent_icl import config as settings
from emergent_icl.errors import Stopped, require, tell
from emergent_icl.launch import bundle, gcloud, slices, supervisor
from emergent_icl.launch import job as jobs
from emergent_icl.launch.gcloud import GcloudError, Place, Resource
from emergent_icl.training import rundir

_LOOKS_WHILE_STOPPING = 15  # About two and a half minutes.


def main(call: cli.Invocation) -> None:
    given = call.flags
    require(
        re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", given.name),
        f"--name={given.name} must be up to 40 lower-case letters, digits and inner hyphens, "
        "starting with a letter.",
    )
    place = Place(given.name, given.zone, given.project)
    asked = [name for name in ("status", "logs", "stop") if given[name].value]
    require(len(asked) <= 1, "Give only one of --status, --logs and --stop.")
    if not asked:
        _launch(call, place)
    elif given.dry_run:
        request = {"status": "state"}.get(asked[0], asked[0])
        _print([place.describe(), place.ask(place.node("JOB"), request)])
        _print([place.delete()] * given.stop)
    else:
        mailbox = jobs.parse(call.rest).mailbox if call.rest and not given.stop else ""
        resource = _ours(place)
        print(_stop(place, resource) if given.stop else _show(place, resource, mailbox, given.logs))


def _launch(call: cli.Invocation, place: Place) -> None:
    given = call.flags
    job = jobs.parse(call.rest)
    tpu = slices.named(given.accelerator)
    jobs.check(job, tpu)
    node = place.node(job.digest())
    create = place.create(node, tpu, given.spot, given.service_account)
    if given.dry_run:
        outcome = f"{job.mailbox}/outcome"
        _print([place.describe(), gcloud.download(f"{job.workdir}/config.json")])
        _print([gcloud.download(job.claim), gcloud.upload(job.claim)])
        _print([gcloud.download(outcome), gcloud.upload(outcome), create])
        _print([place.ship(node, "bundle.tar.gz"), place.start(node)])
        remote = shlex.join(["emergent-icl", *job.arguments])
        print(textwrap.indent(f"Each worker runs: {remote}", "# "))
        return _print([place.ask(node, "state"), place.delete()])

    _ours(place)
    _claim_workdir(job, place)
    with tempfile.TemporaryDirectory() as scratch, _signals_as_exceptions():
        archive = pathlib.Path(scratch, "bundle.tar.gz")
        bundle.write(archive, job, place)
        watcher = supervisor.Supervisor(place, node, create, str(archive), job.mailbox)
        try:
            outcome = watcher.run()
        except BaseException as error:
            if watcher.idle:
                _release_or_warn(place, node)
            elif isinstance(error, KeyboardInterrupt):
                tell(
                    f"Detached. {place.name} keeps running, and costs money, until its job ends. "
                    "The same command attaches again; with --stop it ends the job."
                )
            raise
    endings = {
        "finished": f"Finished. The results are in {job.workdir}.",
        "stopped": "The job was stopped. The same command resumes it.",
        "deleted": f"{place.name} was deleted by someone else. The same command resumes the job.",
    }
    if outcome != "finished":
        raise OSError(endings[outcome])
    print(endings[outcome])


def _claim_workdir(job: jobs.Job, place: Place) -> None:
    if job.workdir in job.configs and (there := gcloud.read(f"{job.workdir}/config.json")):
        saved, wanted = settings.complete(json.loads(there)), job.configs[job.workdir]
        rundir.require_same_config(saved, wanted, f"{job.workdir} holds a run")
    noted = gcloud.read(job.claim)
    if noted and (other := Place(**json.loads(noted))) != place:
        resource = other.look()
        require(
            not resource or not other.owns(resource),
            f"{job.workdir} belongs to the job --name={other.name} --zone={other.zone} "
            f"--project={other.project}. End that with --stop first, or use another --workdir.",
        )
    gcloud.run(gcloud.upload(job.claim), json.dumps(dataclasses.asdict(place)))


def _ours(place: Place) -> Resource | None:
    resource = place.look()
    require(
        resource is None or place.owns(resource),
        f"A queued resource named {place.name} exists, and emergent-icl did not create it. It is "
        "left alone: choose another --name.",
    )
    return resource


def _show(place: Place, resource: Resource | None, mailbox: str, logs: bool) -> str:
    if resource and resource.state == "ACTIVE":
        if logs:
            return gcloud.run(place.ask(resource.node, "logs"))
        return f"{place.name}: ACTIVE, {'. '.join(supervisor.workers(place, resource.node))}"
    state = f"{place.name}: {resource.state if resource else 'no slice'}"
    if not mailbox:
        return f"{state}. Add the job's own command, after --, to see how it last ended."
    if logs:
        return "\n".join(gcloud.read(f"{mailbox}/*.log").splitlines()[-80:]) or f"{state}, no log"
    return f"{state}, {gcloud.read(f'{mailbox}/outcome').strip() or 'never launched'}"


def _stop(place: Place, resource: Resource | None) -> str:
    if resource is None:
        return f"{place.name}: no slice"
    try:
        if resource.state == "ACTIVE":
            gcloud.run(place.ask(resource.node, "stop"))
            for _ in itertools.islice(supervisor.pauses(), _LOOKS_WHILE_STOPPING):
                if supervisor.workers(place, resource.node)[0] != "running":
                    break
    except GcloudError as error:
        tell(f"{error}\nThe job may not have saved; it will resume from its last checkpoint.")
    supervisor.release(place, resource.node)
    return f"{place.name}: stopped"


def _release_or_warn(place: Place, node: str) -> None:
    try:
        supervisor.release(place, node)
    except (GcloudError, KeyboardInterrupt):
        tell(supervisor.left_running(place))


@contextlib.contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    """Treats a closed terminal, or SIGTERM, as Ctrl-C."""

    def interrupt(number: int, _: object) -> None:
        raise Stopped("", number)

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _print(commands: Sequence[gcloud.Command]) -> None:
    for command in commands:
        print(shlex.join(command))
