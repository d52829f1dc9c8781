version: 1
drivers:
  - name: cpu.example.com
    selector: device.attributes["cpu.example.com"].size == "big"
    nodeAllocatableResources:
      cpu: {mapping: {deviceMultiplier: "4"}}
    accounting: additive
    unhealthyConditions: [{type: Ready, status: "False"}]
    unhealthySelector: device.attributes["cpu.example.com"].broken
scoring: {strategy: MostAllocated, resources: {cpu: 1, memory: 1}}
health: {quarantineFor: 1h30m, method: Auto}
reserve: {cpu: "0.1", memory: 1Gi}
preemption: {enabled: false}
queueing: {holdAfter: 30m}
consolidation: {enabled: true, after: 5m, minRuntime: 10m, maxMoves: 8}
quota:
  enforce: true
  deviceClassMappings: [{name: example.com/gpus, deviceClassNames: [gpu.nvidia.com]}]
