{{- /* All that `quarantine --fault` needs. The extender allocates the placeholder, so this touches no tenant's object. */}}
{{- with (.Values.faultHandler).subjects }}
{{- $named := dict "root" $ "name" "dra-extender-fault-handler" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dra-extender-fault-handler
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dra-extender-fault-handler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dra-extender-fault-handler}
subjects: {{ toJson . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "metadataWith" $named | nindent 2 }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, create, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [dra-extender], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "metadataWith" $named | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dra-extender-fault-handler}
subjects: {{ toJson . }}
{{- end }}
