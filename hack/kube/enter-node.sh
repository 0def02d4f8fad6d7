#!/bin/bash
# enter-node.sh NUMBER: gives a node its own cgroups and namespaces. The cgroups are children of the current ones, so
# the machine's limits still apply. They outlive their processes, so they are listed for the teardown.
. "$(dirname "$0")/common.sh"

while IFS=: read -r _ controllers current; do
  controllers=${controllers#name=}
  cgroup=/sys/fs/cgroup/${controllers:-unified}${current%/}/epd-$(basename "$PWD")-node$1
  echo "$cgroup" >>cgroups
  mkdir "$cgroup"
  if [ "$controllers" = cpuset ]; then
    cat "$cgroup/../cpuset.cpus" >"$cgroup/cpuset.cpus"
    cat "$cgroup/../cpuset.mems" >"$cgroup/cpuset.mems"
  fi
  echo $$ >"$cgroup/cgroup.procs"
done <<<"$(cat /proc/self/cgroup)"

exec unshare --net --mount --uts --ipc --cgroup bash "$HERE/node.sh" "$1"
