# Its users repeat a claim's size in their container's request, hence mirrored.
version: 1
drivers:
  - name: dra.cpu  # Grouped by NUMA node,
    selector: &grouped has(device.capacity["dra.cpu"].cpu)
    unlistedNamePrefix: cpudevnuma
    nodeAllocatableResources: &consumed
      cpu: {mapping: {capacityKey: dra.cpu/cpu, capacityMultiplier: "1"}}
  - name: dra.cpu  # by socket,
    selector: *grouped
    unlistedNamePrefix: cpudevsocket
    nodeAllocatableResources: *consumed
  - name: dra.cpu  # or by machine.
    selector: *grouped
    unlistedNamePrefix: cpudevmachine
    nodeAllocatableResources: *consumed
  - name: dra.cpu  # One device per CPU.
    nodeAllocatableResources:
      cpu: {mapping: {deviceMultiplier: "1"}}
    accounting: mirrored
