#!/usr/bin/env bash
# Has a real Kubernetes API server, on loopback and with no node, validate and accept examples/kubernetes. It needs
# micromamba and openssl.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=$PWD/target/kubernetes
[ -x "$tools/bin/kubectl" ] || micromamba create -q -y -p "$tools" -c conda-forge kubernetes-server kubernetes-client etcd
PATH=$tools/bin:$PATH
scratch=$(mktemp -d)
trap 'jobs -p | xargs -r kill -KILL; wait 2>/dev/null; rm -rf "$scratch"' EXIT

openssl genrsa -out "$scratch/key" 2048 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,test,test,system:masters" >"$scratch/tokens"
store=http://127.0.0.1:32379
etcd --data-dir "$scratch/etcd" --listen-client-urls $store --advertise-client-urls $store \
    --listen-peer-urls http://127.0.0.1:32380 >"$scratch/etcd.log" 2>&1 &
kube-apiserver --etcd-servers $store --cert-dir "$scratch" --secure-port 32443 --bind-address 127.0.0.1 \
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 \
    --token-auth-file "$scratch/tokens" --authorization-mode RBAC --allow-privileged --service-account-issuer test \
    --service-account-key-file "$scratch/key" --service-account-signing-key-file "$scratch/key" >"$scratch/api.log" 2>&1 &

ask() {
    NO_PROXY=127.0.0.1 kubectl --kubeconfig /dev/null --cache-dir "$scratch/cache" --server https://127.0.0.1:32443 \
        --certificate-authority "$scratch/apiserver.crt" --token "$token" "$@"
}
until ask get namespace default >/dev/null 2>&1; do
    [ $SECONDS -lt 300 ] || { tail "$scratch/api.log" && exit 1; }
    sleep 1
done
ask apply --validate=strict --warnings-as-errors -k examples/kubernetes
