#!/usr/bin/env bash
# on_own_cluster.sh PROGRAM IMAGE RELEASED_IMAGE COMMAND...
#
# Builds both images on a cluster of one node, and runs COMMAND there. PROGRAM has the verbs `up`,
# `build-image FOLDER TAG`, `exec COMMAND...` and `down`. A cluster that was up already stays up.
set -euo pipefail
cluster=$1 image=$2 released_image=$3
shift 3

released=$(mktemp -d)
trap 'rm -r "$released"' EXIT
if ! "$cluster" exec true 2>/dev/null; then
  trap 'rm -r "$released"; "$cluster" down' EXIT
  "$cluster" up
fi
git archive e8052ea | tar -xC "$released"
"$cluster" build-image "$released" "$released_image"
"$cluster" build-image . "$image"
"$cluster" exec "$@"
