# The example driver's network profile.
version: 1
drivers:
  - name: net.example.com
    nodeAllocatableResources: {}
