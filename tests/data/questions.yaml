# The cluster of the examples in docs/commands.md.
apiVersion: v1
kind: Node
metadata:
  name: n1
  labels: {kubernetes.io/hostname: n1, pool: a}
status:
  capacity: {cpu: '8', memory: 32Gi, pods: '110'}
  allocatable: {cpu: '8', memory: 32Gi, pods: '110'}
  declaredFeatures: [DRANodeAllocatableResources]
---
apiVersion: v1
kind: Node
metadata:
  name: n2
  labels: {kubernetes.io/hostname: n2, pool: b}
status:
  capacity: {cpu: '8', memory: 32Gi, pods: '110'}
  allocatable: {cpu: '8', memory: 32Gi, pods: '110'}
  declaredFeatures: [DRANodeAllocatableResources]
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: dra.cpu}
spec:
  selectors:
  - cel: {expression: device.driver == "dra.cpu"}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: n1-dra.cpu}
spec:
  driver: dra.cpu
  nodeName: n1
  pool: {name: n1, generation: 1, resourceSliceCount: 1}
  devices:
  - name: cpudev000
    attributes: {}
  - name: cpudev001
    attributes: {}
  - name: cpudev002
    attributes: {}
  - name: cpudev003
    attributes: {}
  - name: cpudev004
    attributes: {}
  - name: cpudev005
    attributes: {}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: n2-dra.cpu}
spec:
  driver: dra.cpu
  nodeName: n2
  pool: {name: n2, generation: 1, resourceSliceCount: 1}
  devices:
  - name: cpudev000
    attributes: {}
  - name: cpudev001
    attributes: {}
  - name: cpudev002
    attributes: {}
  - name: cpudev003
    attributes: {}
  - name: cpudev004
    attributes: {}
  - name: cpudev005
    attributes: {}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: solver-cpus, namespace: default}
spec:
  devices:
    requests:
    - name: r
      exactly: {deviceClassName: dra.cpu, count: 3}
status:
  allocation:
    devices:
      results:
      - {request: r, driver: dra.cpu, pool: n1, device: cpudev000}
      - {request: r, driver: dra.cpu, pool: n1, device: cpudev001}
      - {request: r, driver: dra.cpu, pool: n1, device: cpudev002}
---
apiVersion: v1
kind: Pod
metadata:
  name: solver
  namespace: default
  labels: {}
spec:
  schedulerName: dra-extender
  containers:
  - name: app
    image: registry.k8s.io/pause:3.10
    resources:
      requests: {}
      claims:
      - {name: solver-cpus}
  resourceClaims:
  - {name: solver-cpus, resourceClaimName: solver-cpus}
  nodeName: n1
status:
  phase: Running
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: api
  namespace: default
  labels: {}
spec:
  schedulerName: dra-extender
  containers:
  - name: app
    image: registry.k8s.io/pause:3.10
    resources:
      requests: {cpu: '3'}
      claims: []
  nodeName: n1
status:
  phase: Running
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: db
  namespace: default
  labels: {}
spec:
  schedulerName: dra-extender
  containers:
  - name: app
    image: registry.k8s.io/pause:3.10
    resources:
      requests: {cpu: '6'}
      claims: []
  nodeName: n2
status:
  phase: Running
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: team, namespace: default}
spec:
  hard: {cpu: '16'}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: three-cpus, namespace: default}
spec:
  spec:
    devices:
      requests:
      - name: r
        exactly: {deviceClassName: dra.cpu, count: 3}
---
apiVersion: v1
kind: Pod
metadata:
  name: cruncher
  namespace: default
  labels: {}
spec:
  schedulerName: dra-extender
  containers:
  - name: app
    image: registry.k8s.io/pause:3.10
    resources:
      requests: {}
      claims:
      - {name: three-cpus}
  resourceClaims:
  - {name: three-cpus, resourceClaimTemplateName: three-cpus}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  template:
    spec:
      schedulerName: dra-extender
      containers:
      - name: app
        image: registry.k8s.io/pause:3.10
        resources:
          requests: {cpu: '2'}
          claims: []
