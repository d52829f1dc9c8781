# The driver says in an attribute whether a device works. Its taint needs a gate that may be off.
version: 1
drivers:
  - name: gaudi.intel.com
    nodeAllocatableResources: {}
    unhealthySelector: device.attributes["gaudi.intel.com"].healthy == false
