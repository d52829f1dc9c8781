# The values for a cluster with GPUs: helm install dra-extender manifests/chart -f manifests/chart/gpu.yaml ...
policy:
  preemption:
    # An urgent pod evicts pods of lower priority for the devices that it needs.
    devices: true
  scoring:
    # Small pods are placed together, so that whole nodes stay free. Add your driver if it is not here.
    pack: [gpu.nvidia.com, gpu.amd.com, gpu.intel.com, gaudi.intel.com, tpu.google.com, gpu.example.com]
  health:
    # A pod is evicted from a device that has been broken for a minute, if its controller will make it again.
    eviction: {enabled: true}

  # A large job that small pods have overtaken for this long has nodes held for it.
  # The price is idle GPUs: those that come free on the held nodes do no work until the whole job fits.
  # queueing: {holdAfter: 30m}

  # Running pods are moved to other nodes when that lets a waiting job start.
  # The price is restarts: each moved pod is evicted, and loses whatever work it has not saved.
  # consolidation: {enabled: true, after: 5m, minRuntime: 10m, maxMoves: 8}
