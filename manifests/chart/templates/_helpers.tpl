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

{{- define "podSpec" -}}
schedulerName: default-scheduler  # Never our own, or nothing could start us.
serviceAccountName: {{ .name }}
priorityClassName: dra-extender
terminationGracePeriodSeconds: 60
imagePullSecrets: {{ toJson .root.Values.imagePullSecrets }}
nodeSelector: {{ toJson .root.Values.nodeSelector }}
tolerations: {{ toJson .root.Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: {{ .name }}
{{- end }}

{{- define "image" -}}
{{- with .Values.extender.image -}}
image: "{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}"
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
{{- end }}

{{- define "probes" -}}
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  initialDelaySeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{- define "webhookLabels" -}}
app.kubernetes.io/name: dra-extender-webhook
{{- end }}

{{- define "webhookMetadata" -}}
name: dra-extender-webhook
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "webhookLabels" . | nindent 2 }}
{{- end }}

{{/* `helm upgrade --reuse-values` ignores values.yaml, so the defaults that the first release lacked are here too. */}}
{{- define "webhookDefaults" -}}
enabled: false
observe: false
route: claims
replicas: 2
namespaceLabels: {}
exemptNamespaces: [kube-system, kube-public, kube-node-lease]
annotations: {}
certificate: {existingSecret: "", caBundle: ""}
resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 768Mi}
{{- end }}

{{- define "webhook" -}}
{{- mergeOverwrite (include "webhookDefaults" . | fromYaml) (.Values.webhook | default dict) | toYaml }}
{{- end }}
