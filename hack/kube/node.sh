#!/bin/bash
# node.sh NUMBER: containerd, the kubelet and kube-proxy, inside the node's namespaces.
. "$(dirname "$0")/common.sh"
NUMBER=$1
NODE=node$NUMBER
ADDRESS=10.200.0.1$NUMBER

cover_machine_folders() {
  mkdir "$NODE/lib" "$NODE/log"
  mount -t tmpfs tmpfs /run
  mount --bind "$NODE/lib" /var/lib
  mount --bind "$NODE/log" /var/log
}

mount_own_cgroups() {
  local hierarchies hierarchy options
  hierarchies=$(cut -d: -f2 /proc/self/cgroup)
  umount -R /sys
  mount -t sysfs -o ro sysfs /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for hierarchy in $hierarchies; do
    case $hierarchy in name=*) options=none,$hierarchy ;; *) options=$hierarchy ;; esac
    mkdir "/sys/fs/cgroup/${hierarchy#name=}"
    mount -t cgroup -o "$options" cgroup "/sys/fs/cgroup/${hierarchy#name=}"
  done
}

# The kubelet insists on machine-wide sysctls. Make them read-only here, and show it files with the values it wants.
protect_machine_sysctls() {
  local folder setting file
  for folder in vm kernel fs; do mount --bind -o ro /proc/sys/$folder /proc/sys/$folder; done
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$NODE/sysctl-$(basename "${setting%=*}")
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done
}

join_network() {
  wait_for ip link show eth0
  ip link set lo up
  ip addr add "$ADDRESS/24" dev eth0
  ip link set eth0 up
  ip route add 10.244.0.0/16 via $HUB # pods and Services only: there is no default route
  ip route add 10.96.0.0/16 via $HUB
  echo 1 >/proc/sys/net/ipv4/ip_forward # both belong to this network namespace
  echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
}

touch "$NODE/has-network-namespace"
hostname "$NODE"
cover_machine_folders
mount_own_cgroups
protect_machine_sysctls
mount --make-rshared / # with this node's pods alone: unshare has already made every mount private
join_network

start "$NODE-containerd" containerd --config "$NODE/containerd.toml"
wait_for test -S /run/containerd/containerd.sock
for archive in images/*; do ctr --namespace k8s.io images import "$archive"; done
start "$NODE-kubelet" kubelet --config="$PWD/$NODE/kubelet.yaml" --kubeconfig="$NODE.kubeconfig" --node-ip="$ADDRESS"
wait_for kubectl get node "$NODE"
start "$NODE-proxy" kube-proxy --config="$PWD/$NODE/kube-proxy.yaml"
wait
