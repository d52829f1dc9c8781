{{- if ne .Values.mode "webhookOnly" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dra-extender
rules:
  # The ledger.
  - {apiGroups: [""], resources: [nodes, pods, resourcequotas], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceclaims, resourceslices]
    verbs: [list, watch]
  # The scheduler's other filters, for nodes that it has not offered.
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers, csinodes, storageclasses], verbs: [list, watch]}
  # Whether an eviction would fail a Job.
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
  # The objects that declare gangs. A rule for a kind that is not installed does no harm.
  - {apiGroups: [scheduling.k8s.io], resources: [podgroups, workloads], verbs: [list, watch]}
  - {apiGroups: [scheduling.x-k8s.io, scheduling.sigs.k8s.io], resources: [podgroups], verbs: [list, watch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs, pytorchjobs], verbs: [list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [list, watch]}
  # Bind.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  {{- if not .Values.extender.observe }}
  # The annotation, the status entries, nominations and preemption. This subresource cannot change a pod's spec.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events, pods/eviction], verbs: [create]}
  # Freeing a refused pod's claims, and allocating placeholders. From 1.36 that needs both.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch]}
  # Quarantine, where DeviceTaintRules are the method.
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [create, patch, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dra-extender
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dra-extender}
{{ include "subjects" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "metadata" . | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [dra-extender], verbs: [list, watch]}
  {{- if eq .Values.mode "secondScheduler" }}
  # The Lease by which the webhook knows that we are ready.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [dra-extender-ready], verbs: [patch]}
  {{- end }}
  {{- if not .Values.extender.observe }}
  # Quarantine, where placeholders are the method.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [create, patch, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dra-extender}
{{ include "subjects" . }}
{{- if eq .Values.mode "selfManaged" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: dra-extender-lease, namespace: kube-system}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [kube-scheduler], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: dra-extender-lease, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dra-extender-lease}
{{ include "subjects" . }}
{{- end }}
{{- end }}
