#!/bin/bash
# build-image.sh SCRATCH BASE.tar BASE_NAME OUT.tar OUT_NAME: builds ./Containerfile with the buildah unpacked in
# $UNPACKED, with no daemon and no registry. Run it under `unshare --mount`.
set -euo pipefail
scratch=$1 base_archive=$2 base_name=$3 archive=$4 name=$5
libraries=/usr/lib/x86_64-linux-gnu

# buildah writes to /etc/cni and /var/lib, and runs itself again without LD_LIBRARY_PATH.
mkdir "$scratch"/{etc,etc-work,var-lib,tmp}
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$scratch/etc,workdir=$scratch/etc-work" /etc
mount -t overlay overlay -o "lowerdir=$libraries:$UNPACKED$libraries" $libraries
mount --bind "$scratch/var-lib" /var/lib
export TMPDIR=$scratch/tmp

buildah=(buildah --root "$scratch/storage" --runroot "$scratch/run" --storage-driver vfs)
policy=(--signature-policy "$UNPACKED/etc/containers/policy.json")
# pip in the build trusts what this machine trusts, which matters behind a proxy.
certificates=(--volume "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}:/usr/lib/ssl/cert.pem:ro")

"${buildah[@]}" pull "${policy[@]}" "docker-archive:$base_archive"
"${buildah[@]}" build "${policy[@]}" "${certificates[@]}" --isolation chroot --network host --pull-never \
  --build-arg "BASE_IMAGE=$base_name" --tag "$name" --file Containerfile .
rm -f "$archive"
"${buildah[@]}" push "${policy[@]}" "$name" "docker-archive:$archive:$name"
