{{- $webhook := include "webhook" . | fromYaml }}
{{- if $webhook.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "webhookMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dra-extender-webhook
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaims, resourceclaimtemplates], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  # Which pods must be left unmirrored.
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
  - {apiGroups: [autoscaling.k8s.io], resources: [verticalpodautoscalers], verbs: [list, watch]}
  - {apiGroups: ["*"], resources: ["*/scale"], verbs: [get]}
  {{- if not $webhook.observe }}
  # The Event on an autoscaler that came after its pods.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
  {{- if not $webhook.certificate.existingSecret }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [zz-dra-extender]
    verbs: [get, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dra-extender-webhook
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dra-extender-webhook}
subjects:
  - {kind: ServiceAccount, name: dra-extender-webhook, namespace: {{ .Release.Namespace | quote }}}
{{- $leases := include "schedulerLeases" . }}
{{- if or $leases (not $webhook.certificate.existingSecret) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "webhookMetadata" . | nindent 2 }}
rules:
  {{- if not $webhook.certificate.existingSecret }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [dra-extender-webhook], verbs: [get, patch]}
  {{- end }}
  {{- if $leases }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [dra-extender, dra-extender-ready], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "webhookMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dra-extender-webhook}
subjects:
  - {kind: ServiceAccount, name: dra-extender-webhook, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- end }}
