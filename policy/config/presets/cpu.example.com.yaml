version: 1
drivers:
  - name: cpu.example.com
    selector: has(device.capacity["cpu.example.com"].cpu)
    unlistedNamePrefix: numa-
    nodeAllocatableResources:
      cpu: {mapping: {capacityKey: cpu.example.com/cpu, capacityMultiplier: "1"}}
