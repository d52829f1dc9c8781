{{- define "labels" -}}
app.kubernetes.io/name: dra-extender
{{- end }}

{{/* Labels as strings. The first map that has a key wins. */}}
{{- define "mergedLabels" -}}
{{- $merged := dict }}
{{- range $labels := reverse . }}
{{- range $key, $value := $labels }}
{{- $_ := set $merged $key (toString $value) }}
{{- end }}
{{- end }}
{{- toYaml $merged }}
{{- end }}

{{- define "metadataWith" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "mergedLabels" (list (dict "app.kubernetes.io/name" .name) .labels .root.Values.commonLabels) | nindent 2 }}
{{- end }}

{{- define "metadata" -}}
{{- include "metadataWith" (dict "root" . "name" "dra-extender") }}
{{- end }}

{{- define "podLabels" -}}
{{- include "mergedLabels" (list (dict "app.kubernetes.io/name" .name) .root.Values.podLabels .root.Values.commonLabels) }}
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

{{/* A managed cluster's version has a suffix that no image has, as in v1.34.1-gke.100. Argo CD's has no patch. */}}
{{- define "schedulerImage" -}}
{{- $cluster := semver .Capabilities.KubeVersion.Version }}
{{- with .Values.scheduler.image }}
{{- .repository }}:{{ .tag | default (printf "v%d.%d.%d" $cluster.Major $cluster.Minor $cluster.Patch) }}
{{- with .digest }}@{{ . }}{{ end }}
{{- end }}
{{- end }}

{{/* The scheduler's own scores would pull against MostAllocated, so it gets that strategy unless it is given one. */}}
{{- define "profile" -}}
{{- $profile := deepCopy (.Values.scheduler.profile | default dict) }}
{{- $arguments := deepCopy (.Values.scheduler.pluginArgs | default dict) }}
{{- $scoring := (.Values.policy).scoring | default dict }}
{{- if eq ($scoring.strategy | default "") "MostAllocated" }}
{{- $resources := list }}
{{- range $name, $weight := $scoring.resources | default (dict "cpu" 1 "memory" 1) }}
{{- if int $weight }}
{{- $resources = append $resources (dict "name" $name "weight" (int $weight)) }}
{{- end }}
{{- end }}
{{- $arguments = merge $arguments (dict "NodeResourcesFit" (dict "scoringStrategy" (dict "type" "MostAllocated" "resources" $resources))) }}
{{- end }}
{{- range $name, $args := $arguments }}
{{- $_ := set $profile "pluginConfig" (append ($profile.pluginConfig | default list) (dict "name" $name "args" $args)) }}
{{- end }}
{{- set $profile "schedulerName" .Values.schedulerName | toYaml }}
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
{{- with .Values.scheduler.clientConnection }}
clientConnection: {{ toJson . }}
{{- end }}
profiles:
  - {{ include "profile" . | indent 4 | trim }}
{{- if .Values.extender.enabled }}
extenders:
  - urlPrefix: http://127.0.0.1:8888
    filterVerb: filter
    {{- if ne (toString .Values.extender.prioritize) "false" }}
    prioritizeVerb: prioritize
    {{- else if ((.Values.policy).scoring).pack }}
    {{- fail "policy.scoring.pack needs extender.prioritize" }}
    {{- end }}
    bindVerb: bind
    preemptVerb: preempt
    weight: {{ .Values.extender.weight }}
    nodeCacheCapable: true
    ignorable: false
    httpTimeout: 30s
{{- end }}
{{- end }}

{{- define "placement" -}}
schedulerName: default-scheduler  # Never our own, or nothing could start us.
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "podSpec" -}}
{{ include "placement" .root }}
serviceAccountName: {{ .name }}
priorityClassName: {{ .root.Values.priorityClassName | default "dra-extender" | quote }}
terminationGracePeriodSeconds: 60
affinity:
  {{- with .root.Values.affinity }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- if not (hasKey (.root.Values.affinity | default dict) "podAntiAffinity") }}
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: {{ .name }}
  {{- end }}
{{- end }}

{{- define "image" -}}
{{- with .Values.extender.image -}}
image: "{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}"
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
{{- include "metadataWith" (dict "root" . "name" "dra-extender-webhook") }}
{{- end }}

{{/* `helm upgrade --reuse-values` ignores values.yaml, so the defaults that the first release lacked are here too. */}}
{{- define "webhookDefaults" -}}
enabled: false
observe: false
route: claims
divertWhenDown: true
replicas: 2
port: 9443
metricsPort: 8889
hostNetwork: false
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

{{/*
The Leases by which the webhook knows that our scheduler lives, joined by spaces. The first that exists decides.
An upgrade that replaces a leader which renews none of its own goes by the scheduler's until the new one leads.
*/}}
{{- define "schedulerLeases" -}}
{{- $webhook := include "webhook" . | fromYaml }}
{{- $denied := and .Values.admission.validate (has "Deny" (.Values.admission.validationActions | default (list "Deny"))) }}
{{- if and (eq .Values.mode "secondScheduler") (ne $webhook.route "none") $webhook.divertWhenDown (not $denied) }}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace "dra-extender" }}
{{- if not .Values.extender.enabled }}dra-extender
{{- else if and $running (not (contains "--ready-lease" (toJson $running.spec))) }}dra-extender-ready dra-extender
{{- else }}dra-extender-ready
{{- end }}
{{- end }}
{{- end }}
