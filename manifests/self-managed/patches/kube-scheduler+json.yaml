# A kubeadm patch. It points the default scheduler at manifests/self-managed/scheduler.yaml.
- op: add
  path: /spec/containers/0/command/-
  value: --config=/etc/kubernetes/dra-extender-scheduler.yaml
# Without this, it retries waiting pods without pause.
- op: add
  path: /spec/containers/0/command/-
  value: --feature-gates=SchedulerPopFromBackoffQ=false
- op: add
  path: /spec/containers/0/volumeMounts/-
  value: {name: dra-extender, mountPath: /etc/kubernetes/dra-extender-scheduler.yaml, readOnly: true}
- op: add
  path: /spec/volumes/-
  value:
    name: dra-extender
    hostPath: {path: /etc/kubernetes/dra-extender-scheduler.yaml, type: File}
