"""The function libraries that Kubernetes adds to CEL, after k8s.io/apiserver/pkg/cel/library.

A function raises `values.Invalid` where Kubernetes fails too, and anything else where we cannot tell.
"""
