# The cluster of the examples about GPUs in docs/commands.md.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu.nvidia.com}
spec: {selectors: [{cel: {expression: device.driver == "gpu.nvidia.com"}}]}
---
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Node, metadata: {name: g1}, status: &size {allocatable: {cpu: "8", memory: 32Gi, pods: "110"}}}
- {apiVersion: v1, kind: Node, metadata: {name: g2}, status: *size}
- {apiVersion: v1, kind: Node, metadata: {name: plain}, status: *size}
- apiVersion: resource.k8s.io/v1
  kind: ResourceSlice
  metadata: {name: g1}
  spec: {driver: gpu.nvidia.com, nodeName: g1, pool: {name: g1, resourceSliceCount: 1}, devices: [{name: gpu-0}, {name: gpu-1}]}
- apiVersion: resource.k8s.io/v1
  kind: ResourceSlice
  metadata: {name: g2}
  spec: {driver: gpu.nvidia.com, nodeName: g2, pool: {name: g2, resourceSliceCount: 1}, devices: [{name: gpu-0}]}
- apiVersion: resource.k8s.io/v1
  kind: ResourceClaimTemplate
  metadata: {name: pair}
  spec: {spec: {devices: {requests: [{name: r, exactly: {deviceClassName: gpu.nvidia.com, count: 2}}]}}}
- apiVersion: resource.k8s.io/v1
  kind: ResourceClaim
  metadata: {name: notebook}
  spec: {devices: {requests: [{name: r, exactly: {deviceClassName: gpu.nvidia.com}}]}}
  status: {allocation: {devices: {results: [{request: r, driver: gpu.nvidia.com, pool: g1, device: gpu-0}]}}}
- apiVersion: v1
  kind: Pod
  metadata: {name: notebook, labels: {app: notebook}}
  spec:
    nodeName: g1
    containers: &containers [{name: app, image: app, resources: {claims: [{name: gpus}]}}]
    resourceClaims: [{name: gpus, resourceClaimName: notebook}]
  status: {phase: Running}
- apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata: {name: notebook}
  spec: {minAvailable: 1, selector: {matchLabels: {app: notebook}}}
- apiVersion: v1
  kind: Pod
  metadata: {name: train-0}
  spec: &trainer {containers: *containers, resourceClaims: [{name: gpus, resourceClaimTemplateName: pair}]}
- {apiVersion: v1, kind: Pod, metadata: {name: train-1}, spec: *trainer}
- apiVersion: v1
  kind: Pod
  metadata: {name: queued}
  spec: {containers: [{name: app, image: app}], schedulingGates: [{name: kueue.x-k8s.io/admission}]}
- apiVersion: kubeflow.org/v2beta1
  kind: MPIJob
  metadata: {name: solve}
  spec:
    mpiReplicaSpecs:
      Launcher: {template: {spec: {containers: [{name: app, image: app}]}}}
      Worker: {template: {spec: *trainer}}
- apiVersion: batch/v1
  kind: Job
  metadata: {name: pretrain}
  spec:
    parallelism: 3
    template:
      metadata: {annotations: {dra-extender/gang-size: "3"}}
      spec: {containers: *containers, resourceClaims: [{name: gpus, resourceClaimTemplateName: single}]}
- apiVersion: resource.k8s.io/v1
  kind: ResourceClaimTemplate
  metadata: {name: single}
  spec: {spec: {devices: {requests: [{name: r, exactly: {deviceClassName: gpu.nvidia.com}}]}}}
