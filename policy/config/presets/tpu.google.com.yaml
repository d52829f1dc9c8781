# Its health comes through the kubelet.
version: 1
drivers:
  - name: tpu.google.com
    nodeAllocatableResources: {}
