#!/usr/bin/env bash
# Runs on every worker of a slice, in the unpacked bundle: worker.sh start|state|logs|stop.
#
# The job holds running.lock while it lives, and ends by writing one of these to `outcome`:
#   finished, failed, stopped (by the user), interrupted (by the machine).
set -u
cd "$(dirname "$0")" || exit
source ./job.sh

start() {
  exec 9>running.lock
  flock 9
  touch started
  setsid nohup bash worker.sh run >>log 2>&1 </dev/null &
}

install() {
  PATH="$PATH:$PWD/tools/bin"
  command -v uv >/dev/null || python3 -m pip install --quiet --target tools uv || return
  uv venv --quiet --no-project --python "$python_version" venv || return
  uv pip install --quiet --python venv/bin/python -r requirements.txt -c constraints.txt
}

run() {
  trap 'interrupted=1; [ -e pid ] && kill -TERM "$(cat pid)"' TERM
  echo started | timeout 120 gcloud storage cp - "$mailbox/outcome" 2>upload.log
  echo "Installing Python $python_version and libraries."
  install
  local status=$?
  if [ "$status" = 0 ] && [ ! -e stop ] && [ -z "${interrupted:-}" ]; then
    venv/bin/python -m emergent_icl "${arguments[@]}" 9>&- &
    echo $! >pid
    [ -e stop ] && kill -TERM $!
    # A trapped signal ends `wait` while the job is still saving.
    until wait $!; status=$?; ! kill -0 $! 2>/dev/null; do :; done
    rm pid
  fi

  local outcome=failed
  if [ -e stop ]; then
    outcome=stopped
  elif [ "$status" = 143 ] || [ -n "${interrupted:-}" ]; then
    outcome=interrupted
  elif [ "$status" = 0 ]; then
    outcome=finished
  fi
  echo "The job has $outcome, with exit status $status."
  echo "$outcome" >outcome.partial
  timeout 120 gcloud storage cp log "$mailbox/$(hostname).log" 2>>upload.log
  timeout 120 gcloud storage cp outcome.partial "$mailbox/outcome" 2>>upload.log
  mv outcome.partial outcome

  sleep "$grace_seconds"
  for _ in 1 2 3; do
    "${release[@]}" && return
    sleep 60
  done
  echo "Could not release the slice. It costs money until it is deleted."
}

state() {
  local state=running
  flock -n running.lock true && state=lost
  [ -e outcome ] && state=$(cat outcome)
  echo "state: $state"
  grep -aE '^(Installing |step [0-9]+/|\[[0-9]+/)' log | tail -n 1 | sed 's/^/progress: /'
}

logs() {
  echo "== $(hostname)"$'\n'"$(tail -n 40 log)"
}

stop() {
  touch stop
  [ ! -e pid ] || kill -TERM "$(cat pid)" || true
}

"$1"
