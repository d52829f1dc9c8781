# Device names change whenever this driver restarts, so running pods often hold unlisted ones.
version: 1
drivers:
  - name: dra.memory
    accounting: mirrored
  - name: dra.memory
    selector: '!device.attributes["resource.kubernetes.io"].hugeTLB'
    unlistedNamePrefix: memory-
    nodeAllocatableResources:
      memory: &consumed {mapping: {capacityKey: size, capacityMultiplier: "1"}}
  - name: dra.memory
    selector: device.attributes["resource.kubernetes.io"].pageSize == "2Mi"
    unlistedNamePrefix: hugepages-2mi-
    nodeAllocatableResources: {hugepages-2Mi: *consumed}
  - name: dra.memory
    selector: device.attributes["resource.kubernetes.io"].pageSize == "1Gi"
    unlistedNamePrefix: hugepages-1gi-
    nodeAllocatableResources: {hugepages-1Gi: *consumed}
  - name: dra.memory
    selector: device.attributes["resource.kubernetes.io"].pageSize == "64Ki"
    unlistedNamePrefix: hugepages-64ki-
    nodeAllocatableResources: {hugepages-64Ki: *consumed}
  - name: dra.memory
    selector: device.attributes["resource.kubernetes.io"].pageSize == "32Mi"
    unlistedNamePrefix: hugepages-32mi-
    nodeAllocatableResources: {hugepages-32Mi: *consumed}
  - name: dra.memory
    selector: device.attributes["resource.kubernetes.io"].pageSize == "512Mi"
    unlistedNamePrefix: hugepages-512mi-
    nodeAllocatableResources: {hugepages-512Mi: *consumed}
  - name: dra.memory
    selector: device.attributes["resource.kubernetes.io"].pageSize == "16Gi"
    unlistedNamePrefix: hugepages-16gi-
    nodeAllocatableResources: {hugepages-16Gi: *consumed}
