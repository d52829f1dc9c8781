# Its `memory` capacity is the GPU's own. The attribute `health` is Healthy, Unhealthy or Unknown.
version: 1
drivers:
  - name: gpu.intel.com
    nodeAllocatableResources: {}
  - name: gpu.intel.com
    selector: device.attributes["gpu.intel.com"].health != "Unknown"
    unhealthySelector: device.attributes["gpu.intel.com"].health == "Unhealthy"
