apiVersion: v2
name: dra-extender
description: A kube-scheduler that counts DRA claims and pod requests in one ledger
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
