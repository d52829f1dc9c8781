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

{{/*
The scheduler's feature gates. It does not start if it is given a gate that it lacks, a locked gate's other value,
or a gate without those that it depends on.
*/}}
{{- define "featureGates" -}}
{{- $minor := (semver .Capabilities.KubeVersion.Version).Minor | int }}
{{- with regexFind "^v?1[.][0-9]+" (toString .Values.scheduler.image.tag) }}
{{- $minor = splitList "." . | last | int }}
{{- end }}
{{- $gates := dict }}
{{- /* Without this, it retries waiting pods without pause. A version that we do not know may have locked it on. */}}
{{- if and .Values.extender.enabled (le $minor 37) }}
{{- $_ := set $gates "SchedulerPopFromBackoffQ" "false" }}
{{- end }}
{{- range $gate, $on := .Values.scheduler.featureGates }}
{{- $_ := set $gates $gate (toString $on) }}
{{- end }}
{{- /* Gangs are routed to this scheduler, so it must read them wherever the API server serves them. */}}
{{- range list "v1alpha1/Workload" "v1alpha2/PodGroup" "v1alpha3/PodGroup" "v1beta1/PodGroup" }}
{{- if and ($.Capabilities.APIVersions.Has (print "scheduling.k8s.io/" .)) (ge $minor 35) (ne (get $gates "GenericWorkload") "false") }}
{{- $gates = merge $gates (dict "GenericWorkload" "true" "GangScheduling" "true") }}
{{- end }}
{{- end }}
{{- if eq (get $gates "WorkloadAwarePreemption") "true" }}
{{- $gates = merge $gates (dict "GangScheduling" "true") }}
{{- end }}
{{- if has "true" (list (get $gates "GangScheduling") (get $gates "TopologyAwareWorkloadScheduling")) }}
{{- $gates = merge $gates (dict "GenericWorkload" "true") }}
{{- end }}
{{- /* From 1.37, GenericWorkload stands for these two as well. */}}
{{- ternary (omit $gates "GangScheduling" "WorkloadAwarePreemption") $gates (ge $minor 37) | toYaml }}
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
clientConnection: {{ mergeOverwrite (dict "qps" 500 "burst" 1000) (.Values.scheduler.clientConnection | default dict) | toJson }}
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
    httpTimeout: 60s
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
enabled: true
observe: false
route: all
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

{{/* The webhook's values as they take effect. It observes whenever the extender does, and routes only to a second scheduler. */}}
{{- define "webhook" -}}
{{- $webhook := mergeOverwrite (include "webhookDefaults" . | fromYaml) (.Values.webhook | default dict) }}
{{- $_ := set $webhook "observe" (or $webhook.observe .Values.extender.observe false) }}
{{- $_ := set $webhook "route" (ternary $webhook.route "none" (and $webhook.enabled (eq .Values.mode "secondScheduler"))) }}
{{- toYaml $webhook }}
{{- end }}

{{/*
The policy file. The default scheduler's pods may be victims where their replacements come to our scheduler.
An extender that observes gets the policy that it would enforce.
*/}}
{{- define "policy" -}}
{{- $webhook := include "webhook" . | fromYaml }}
{{- $policy := deepCopy (.Values.policy | default dict) }}
{{- $preemption := $policy.preemption | default dict }}
{{- $routesAll := and (eq $webhook.route "all") (not $webhook.namespaceLabels) (or .Values.extender.observe (not $webhook.observe)) }}
{{- if and $routesAll (kindIs "invalid" $preemption.victimSchedulers) }}
{{- $_ := set $policy "preemption" (set $preemption "victimSchedulers" (list "default-scheduler")) }}
{{- end }}
{{- toYaml $policy }}
{{- end }}

{{/* What admission.validate does to a pod that names another scheduler. While we observe, it denies none. */}}
{{- define "validationActions" -}}
{{- ternary (list "Warn" "Audit") (.Values.admission.validationActions | default (list "Deny")) (eq (toString .Values.extender.observe) "true") | toJson }}
{{- end }}

{{/*
The Leases by which the webhook knows that our scheduler lives, joined by spaces. The first that exists decides.
An upgrade that replaces a leader which renews none of its own goes by the scheduler's until the new one leads.
*/}}
{{- define "schedulerLeases" -}}
{{- $webhook := include "webhook" . | fromYaml }}
{{- $denied := and .Values.admission.validate (contains "Deny" (include "validationActions" .)) }}
{{- if and (ne $webhook.route "none") $webhook.divertWhenDown (not $denied) }}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace "dra-extender" }}
{{- if not .Values.extender.enabled }}dra-extender
{{- else if and $running (not (contains "--ready-lease" (toJson $running.spec))) }}dra-extender-ready dra-extender
{{- else }}dra-extender-ready
{{- end }}
{{- end }}
{{- end }}
