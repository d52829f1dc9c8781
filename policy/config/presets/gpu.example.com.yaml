# Its `memory` capacity is the GPU's own, never the node's.
version: 1
drivers:
  - name: gpu.example.com
    nodeAllocatableResources: {}
