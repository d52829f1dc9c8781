apiVersion: v2
name: dra-extender
description: A kube-scheduler that counts DRA claims and pod requests in one ledger
type: application
# The package, the image and the manifests take their version from here.
version: &version 0.4.0
appVersion: *version
kubeVersion: ">=1.34.0-0"
