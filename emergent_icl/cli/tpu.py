"""The `launch` command, which runs another on a Cloud TPU slice."""

from emergent_icl.cli.flags import REQUIRED, Command, Invocation
from emergent_icl.errors import Stopped, require

_FLAGS = {
    "name": (REQUIRED, "the job's name: lower-case letters, digits and hyphens"),
    "zone": (REQUIRED, "the Google Cloud zone"),
    "project": (REQUIRED, "the Google Cloud project"),
    "accelerator": ("", "the slice, such as v5litepod-16, v4-32, v5p-8 or v6e-4"),
    "spot": (False, "use preemptible VMs, and request them again when they are taken"),
    "reserved": (False, "use the project's reservation"),
    "flex_start": (False, "use flex-start VMs, which Google itself ends after --max_hours"),
    "network": ("", "the workers' VPC network; by default the one named default"),
    "subnetwork": ("", "its subnetwork"),
    "internal_ips": (False, "give the workers no external addresses"),
    "service_account": ("", "the workers' service account; by default the project's own"),
    "max_hours": (0.0, "save and release after this many hours on slices; 0 for no limit"),
    "stall_minutes": (60, "end the job and release its slice after this long without progress"),
    "dry_run": (False, "print every command and run none"),
    "status": (False, "show the job's state"),
    "logs": (False, "show the end of the job's log"),
    "stop": (False, "save, stop the job and release its slice"),
}


def launch(call: Invocation) -> None:
    """Run train or sweep, given after --, on a Cloud TPU slice."""
    # Imported here, so that --help does not wait for JAX.
    from emergent_icl.cli.launching import job_of
    from emergent_icl.launch import command, gcloud, slices

    flags = call.flags
    place = gcloud.Place(flags.name, flags.zone, flags.project)
    require(flags.status + flags.logs + flags.stop <= 1, "Give one of --status, --logs and --stop.")
    request: command.Request
    if flags.stop:
        request = command.Stop(place)
    elif flags.status or flags.logs:
        job = job_of(call.rest, offline=flags.dry_run) if call.rest else None
        request = command.Show(place, flags.logs, job)
    else:
        minutes = flags.stall_minutes
        hours = flags.max_hours
        require(10 <= minutes <= 10_000, f"--stall_minutes={minutes} must be from 10 to 10,000.")
        require(not hours or 0.5 <= hours <= 10_000, f"--max_hours={hours} must be 0.5 to 10,000.")
        offline_job = job_of(call.rest, offline=True)  # To find mistakes before using the cloud.
        options = {name: flags[name].value for name in slices.Slice._fields if name in flags}
        tpu = slices.named(max_seconds=round(3600 * hours), **options)
        offline_job.check(tpu)
        job = job_of(call.rest, offline=flags.dry_run)
        request = command.Start(place, job, tpu, stall_seconds=60 * minutes)
    try:
        print(command.dry_run(request) if flags.dry_run else request.run())
    except KeyboardInterrupt:
        raise Stopped(
            "Detached. A slice that has been requested runs its job, and costs money until that "
            "ends. The same command attaches again; with --stop it ends the job."
        ) from None


COMMAND = Command(launch, _FLAGS)
