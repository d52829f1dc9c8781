# Its `memory` capacity is the GPU's own. It publishes nothing on health.
version: 1
drivers:
  - name: gpu.amd.com
    nodeAllocatableResources: {}
