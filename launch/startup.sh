# The body of a slice's startup script. It runs as root on every worker, at every boot, below the
# variables that bundle.py writes. However it ends, `finish` releases the slice.
#
# Each worker writes HOST.log and HOST.state to the mailbox, a folder in the bucket, and reads
# everyone's state from there. mailbox.py gives the format of a state.
#
# Files in the working folder, which outlast a reboot:
#   log      The output of the install and of the job.
#   journal  The output of this script.
#   began    When the worker first started.
#   boots    A line for each boot: how much progress the job had made by then.
#   outcome  How the job ended, if it is not to be resumed.
#
# Commands are substituted with backticks. Bash 5.2 loses a trap, or aborts, if the signal comes
# while it expands $(...).
set -u -m # With -m, the job and its children are one process group.
export HOME=${HOME:-/root} PATH=$PATH:/snap/bin CLOUDSDK_CORE_DISABLE_FILE_LOGGING=true
# If anyone reports one of these, every worker ends its job. `together` is 1 when all workers train
# one run, so that one failure ends it. In a sweep, the others go on.
ending_states='stop|hung|expired'
if ((together)); then ending_states+='|failed'; fi

state=installing
outcome=         # How the job ends, once that is known.
may_delete=yes
own_state=       # The line last written to HOST.state.
all_states=      # The lines last read from every .state file.
job_pid=
most_progress=0  # The most lines of progress seen, over all workers.
progressed_at=0  # When this worker's state last changed, or any worker made progress.
gcloud_seconds=120

# Runs gcloud. The images' older gcloud has some commands only under `alpha`.
cloud() {
  timeout --foreground "$gcloud_seconds" gcloud "$@" ||
    timeout --foreground "$gcloud_seconds" gcloud alpha "$@"
}

# Runs a gcloud deletion, and notes if the worker lacks the right to it.
delete() {
  local answer
  answer=`cloud "$@" 2>&1` && return
  echo "$answer"
  if [[ $answer = *PERMISSION_DENIED* ]]; then may_delete=no; fi
  false
}

# How many lines of progress the job has printed, and the last of them.
progress() { grep -acE "$progress_pattern" log; }
latest() { grep -aE "$progress_pattern" log | tail -n 1; }

# Uploads a file to the mailbox, unless it is unchanged.
send() { cmp -s "$1" "$1.sent" || { cloud storage cp "$1" "$mailbox/$1" && cp "$1" "$1.sent"; }; }

# Uploads this worker's log and state, and downloads everyone's state.
exchange() {
  local before=$own_state total fresh
  own_state="$state `progress` $may_delete `latest`"
  tail -c 200000 log >"$HOSTNAME.log"
  echo "$own_state" >"$HOSTNAME.state"
  send "$HOSTNAME.log"
  send "$HOSTNAME.state"
  # If the bucket cannot be read, keep the states from last time.
  if fresh=`cloud storage cat "$mailbox/*.state"`; then all_states=$fresh; fi
  total=`awk '{ total += $2 } END { print total + 0 }' <<<"$all_states"`
  if [ "$own_state" != "$before" ] || ((total > most_progress)); then progressed_at=$SECONDS; fi
  if ((total > most_progress)); then most_progress=$total; fi
}

# Succeeds if a worker or the launcher reports one of these states, given as a|b.
anyone() { grep -qE "^($1)\b" <<<"$all_states"; }

idle_for() { ((SECONDS - progressed_at > $1)); }

ask_to_end() { [ -z "$job_pid" ] || kill -TERM -- "-$job_pid" 2>/dev/null; } # Training saves first.

ends_within() { timeout "$1" tail --pid="$job_pid" --sleep-interval=0.1 -f /dev/null; }

# As ends_within, but a signal cuts the wait short.
await() {
  ends_within "$1" &
  wait $!
  ! kill -0 "$job_pid" 2>/dev/null
}

# Runs a command, and ends it as soon as there is an outcome.
supervise() {
  "$@" >>log 2>&1 </dev/null &
  job_pid=$!
  until exchange; [ -n "$outcome" ] || await "$tick_seconds"; do
    if ((together)) && anyone failed && ((`wc -l <boots` > 1)); then
      outcome=interrupted # The others failed because this worker restarted.
    elif anyone "$ending_states"; then
      outcome=stopped
    elif ((max_seconds && EPOCHSECONDS - `cat began` > max_seconds - grace_seconds)); then
      outcome=expired
    elif idle_for "$grace_seconds" && cloud "${describe_health[@]}" | grep -q MAINTENANCE; then
      outcome=interrupted
    elif idle_for "$stall_seconds"; then
      outcome=hung && echo "No progress in $stall_seconds seconds." >>log
    fi
  done
  ask_to_end
  ends_within "$grace_seconds" || kill -KILL -- "-$job_pid"
  wait "$job_pid"
  local status=$?
  job_pid=
  echo "Exit status $status, while $state." >>log
  if ((status == 143)); then outcome=${outcome:-interrupted}; fi # Ended by SIGTERM.
  if ((status != 0)); then outcome=${outcome:-failed}; fi
}

install() (
  set -e
  echo "Installing Python $python_version and libraries."
  rm -rf job
  mkdir job
  cd job
  gcloud_seconds=0 cloud storage cp "$mailbox/bundle.tar.gz" bundle.tar.gz
  tar -xzf bundle.tar.gz
  PATH=$PATH:$PWD/tools/bin
  command -v uv >/dev/null || python3 -m pip install --quiet --target tools uv
  uv venv --quiet --no-project --python "$python_version" venv
  uv pip install --quiet --python venv/bin/python -r requirements.txt -c constraints.txt
)

train() { cd job && exec venv/bin/python -m emergent_icl "${arguments[@]}"; }

# Reports the outcome, waits for the other workers, and deletes the slice.
finish() {
  state=${outcome:-failed}
  [ "$state" = interrupted ] || echo "$state" >outcome
  exchange
  flock --unlock 9 # The job has saved, so the shutdown script can stop waiting.
  # Wait while others are saving or, in a sweep, still training. Two kinds of worker wait even if
  # no other is running: one that is restarting, and one of a sweep (together=0) that has failed,
  # perhaps before the others could report.
  while anyone 'installing|running' || [[ $state$together =~ ^(interrupted|failed0) ]]; do
    if ((together)) || anyone "$ending_states|finished" || ! anyone 'installing|running'; then
      idle_for "$grace_seconds" && break
    fi
    idle_for $((stall_seconds + grace_seconds)) && break
    sleep "$tick_seconds"
    exchange
  done
  # By this file, the launcher can tell our deletion from one made by hand.
  echo >"$HOSTNAME.releasing" && send "$HOSTNAME.releasing"
  until delete "${delete_slice[@]}"; do
    exchange
    sleep "$tick_seconds"
  done
}

trap finish EXIT
trap 'outcome=${outcome:-interrupted}; ask_to_end' TERM
mkdir -p "$HOME/emergent-icl" && cd "$HOME/emergent-icl" && touch log || exit
# Write to a file, since a shutdown kills whatever reads this script's output before the job saves.
exec >>journal 2>&1
# The shutdown script signals the process named in `pid`, then waits for the lock on that file.
exec 9>pid && flock 9 && echo $$ >&9
[ -e began ] || echo "$EPOCHSECONDS" >began
ulimit -l unlimited 2>/dev/null # The TPU driver needs more than a service is given.
ulimit -n 100000 2>/dev/null
if [ -e outcome ]; then outcome=`cat outcome` && exit; fi
progress >>boots
if ((`progress | grep -cxf - boots` > 3)); then
  echo "The worker has restarted three times without progress." >>log
  exit
fi
# Deleting a slice that does not exist is harmless, and shows whether this worker may delete one.
delete "${delete_absent_slice[@]}"
supervise install
[ -z "$outcome" ] || exit
state=running
supervise train
outcome=${outcome:-finished}
