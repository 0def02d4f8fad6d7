#!/bin/bash
# Keeps the cluster's PID namespace alive until standard input has a line or closes, as it does if the caller is killed.
# When this script ends, the kernel ends every process of the cluster and drops its mounts and networks.
{ bash "$(dirname "$0")/hub.sh" || kill $$; } </dev/null &
read -r
