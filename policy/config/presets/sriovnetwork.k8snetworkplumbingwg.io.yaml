# It publishes nothing on health.
version: 1
drivers:
  - name: sriovnetwork.k8snetworkplumbingwg.io
    nodeAllocatableResources: {}
