# Its `memory` capacity is the GPU's own, never the node's.
# A fatal XID or a lost GPU has the effect NoSchedule, so is Unhealthy whatever its key.
version: 1
drivers:
  - name: gpu.nvidia.com
    nodeAllocatableResources: {}
    taintHealth:
      gpu.nvidia.com/xid: Healthy
      gpu.nvidia.com/unmonitored: Unknown
