{{- define "labels" -}}
app.kubernetes.io/name: dra-extender
{{- end }}

{{- define "metadata" -}}
name: dra-extender
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "labels" . | nindent 2 }}
{{- end }}

{{- define "subjects" -}}
subjects:
{{- if eq .Values.mode "selfManaged" }}
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: dra-extender}
{{- else }}
  - {kind: ServiceAccount, name: dra-extender, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- end }}

{{- define "securityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A managed cluster's version has a suffix, as in v1.34.1-gke.100, that no image has. */}}
{{- define "schedulerTag" -}}
{{- .Values.scheduler.image.tag | default (regexFind "^v[0-9]+\\.[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version) }}
{{- end }}

{{- define "schedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  leaderElect: true
  resourceNamespace: {{ .Release.Namespace | quote }}
  resourceName: dra-extender
{{- if .Values.extender.enabled }}
podMaxBackoffSeconds: 5
{{- end }}
profiles:
  - schedulerName: {{ .Values.schedulerName | quote }}
{{- if .Values.extender.enabled }}
extenders:
  - urlPrefix: http://127.0.0.1:8888
    filterVerb: filter
    prioritizeVerb: prioritize
    bindVerb: bind
    preemptVerb: preempt
    weight: {{ .Values.extender.weight }}
    nodeCacheCapable: true
    ignorable: false
    httpTimeout: 30s
{{- end }}
{{- end }}
