#!/bin/sh
# abn-serve builds any missing or stale TensorRT plans, then starts Triton. Arguments are passed on to it.
# It listens on the container's own interfaces; Compose and Kubernetes decide who can reach those.
exec abn-serve "${ABN_REPOSITORY:-/models}" --host "${ABN_HOST:-0.0.0.0}" "$@"
