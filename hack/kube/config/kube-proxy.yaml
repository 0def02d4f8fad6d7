apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
clientConnection: {kubeconfig: "$state/proxy.kubeconfig"}
clusterCIDR: 10.244.0.0/16
oomScoreAdj: 0
# With any other values, it writes machine-wide settings.
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
