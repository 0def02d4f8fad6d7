apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: "$state/pki/ca.crt"}}
tlsCertFile: "$state/pki/node$number.crt"
tlsPrivateKeyFile: "$state/pki/node$number.key"
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
makeIPTablesUtilChains: false
clusterDNS: [10.200.0.1]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/flex
# Change no sysctl, and ask for nothing that needs CAP_SYS_RESOURCE.
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $open_files
# The disk is the machine's, and may be nearly full. A collected image could not be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: 0%, imagefs.available: 0%, nodefs.inodesFree: 0%}
