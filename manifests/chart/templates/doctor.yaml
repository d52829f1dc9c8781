{{- /* `helm test`. The permissions only read, and exist only while it runs. */}}
{{- define "doctorHook" -}}
annotations:
  helm.sh/hook: test
  helm.sh/hook-weight: "-1"
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
{{- $named := dict "root" . "name" "dra-extender-doctor" }}
{{- $home := ternary "kube-system" .Release.Namespace (eq .Values.mode "selfManaged") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "metadataWith" $named | nindent 2 }}
  {{- include "doctorHook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dra-extender-doctor
  {{- include "doctorHook" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods, resourcequotas], verbs: [get, list]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, devicetaintrules, resourceclaims, resourceslices], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims, persistentvolumes], verbs: [list]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers, csinodes, storageclasses], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
  - {apiGroups: [autoscaling.k8s.io], resources: [verticalpodautoscalers], verbs: [list]}
  - {apiGroups: ["*"], resources: ["*/scale"], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [dra-extender, kueue-manager-config], verbs: [get]}
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["https:dra-extender-webhook:443"], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [dra-extender, kube-scheduler], verbs: [get]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], resourceNames: [dra-extender, dra-extender-webhook], verbs: [get]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [dra-extender], verbs: [get]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [zz-dra-extender], verbs: [get]}
  - {nonResourceURLs: [/metrics], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dra-extender-doctor
  {{- include "doctorHook" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dra-extender-doctor}
subjects:
  - {kind: ServiceAccount, name: dra-extender-doctor, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dra-extender-doctor
  namespace: {{ $home | quote }}
  {{- include "doctorHook" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dra-extender-doctor
  namespace: {{ $home | quote }}
  {{- include "doctorHook" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dra-extender-doctor}
subjects:
  - {kind: ServiceAccount, name: dra-extender-doctor, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "metadataWith" $named | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "placement" . | nindent 2 }}
  serviceAccountName: dra-extender-doctor
  restartPolicy: Never
  containers:
    - name: doctor
      {{- include "image" . | nindent 6 }}
      args: [doctor, --namespace={{ .Release.Namespace }}]
      resources: {requests: {cpu: 50m, memory: 128Mi}}
      {{- include "securityContext" . | nindent 6 }}
