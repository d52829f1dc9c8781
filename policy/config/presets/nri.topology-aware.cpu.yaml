version: 1
drivers:
  - name: nri.topology-aware.cpu
    nodeAllocatableResources:
      cpu: {mapping: {capacityKey: nri/cpus, capacityMultiplier: "1"}}
