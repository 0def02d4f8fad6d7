apiVersion: v1
kind: Config
current-context: rig
clusters:
  - name: rig
    cluster: {server: "https://10.200.0.1:6443", certificate-authority: "$state/pki/ca.crt"}
users:
  - name: rig
    user: {client-certificate: "$state/pki/$name.crt", client-key: "$state/pki/$name.key"}
contexts:
  - name: rig
    context: {cluster: rig, user: rig, namespace: default}
