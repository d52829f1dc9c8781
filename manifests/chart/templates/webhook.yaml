{{- $webhook := include "webhook" . | fromYaml }}
{{- if $webhook.enabled }}
{{- $existing := $webhook.certificate.existingSecret }}
{{- if and $existing (not (or $webhook.certificate.caBundle $webhook.annotations)) }}
{{- fail "webhook.certificate.existingSecret needs webhook.certificate.caBundle, or webhook.annotations that inject one" }}
{{- end }}
{{- if not $existing }}
---
# The webhook fills it. With no data here, an upgrade or a sync leaves the certificate alone.
apiVersion: v1
kind: Secret
metadata:
  {{- include "webhookMetadata" . | nindent 2 }}
type: Opaque
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "webhookMetadata" . | nindent 2 }}
spec:
  selector:
    {{- include "webhookLabels" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: {{ $webhook.port }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "webhookMetadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "webhookLabels" . | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "webhookMetadata" . | nindent 2 }}
spec:
  replicas: {{ $webhook.replicas }}
  {{- if $webhook.hostNetwork }}
  # A new replica cannot start beside an old one that has its ports.
  strategy: {rollingUpdate: {maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels:
      {{- include "webhookLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "podLabels" (dict "root" . "name" "dra-extender-webhook") | nindent 8 }}
      {{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
      {{- if eq (toString (get $annotations "prometheus.io/port")) "8889" }}
      {{- $_ := set $annotations "prometheus.io/port" (toString $webhook.metricsPort) }}
      {{- end }}
      annotations: {{ toJson $annotations }}
    spec:
      {{- include "podSpec" (dict "root" . "name" "dra-extender-webhook") | nindent 6 }}
      {{- if $webhook.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      containers:
        - name: webhook
          {{- include "image" . | nindent 10 }}
          args:
            - webhook
            - --policy=/etc/dra-extender/policy.yaml
            - --log-level={{ .Values.extender.logLevel }}
            {{- if ne (int $webhook.port) 9443 }}
            - --listen=:{{ $webhook.port }}
            {{- end }}
            {{- if ne (int $webhook.metricsPort) 8889 }}
            - --metrics-listen=:{{ $webhook.metricsPort }}
            {{- end }}
            {{- if $existing }}
            - --tls-cert=/etc/tls/tls.crt
            - --tls-key=/etc/tls/tls.key
            {{- else }}
            - --tls-secret=dra-extender-webhook
            - --configuration=zz-dra-extender
            {{- end }}
            {{- if ne $webhook.route "none" }}
            - --scheduler-name={{ .Values.schedulerName }}
            {{- end }}
            {{- if eq $webhook.route "all" }}
            - --route-all
            - --pool-taint={{ .Values.admission.poolTaint }}
            {{- end }}
            {{- if eq (toString (.Values.scheduler.featureGates).DRANodeAllocatableResources) "true" }}
            - --node-allocatable-gate
            {{- end }}
            {{- range include "schedulerLeases" . | splitList " " | compact }}
            - --scheduler-lease={{ $.Release.Namespace }}/{{ . }}
            {{- end }}
            {{- if $webhook.observe }}
            - --observe
            {{- end }}
          ports:
            - {name: https, containerPort: {{ $webhook.port }}}
            - {name: metrics, containerPort: {{ $webhook.metricsPort }}}
          {{- include "probes" . | nindent 10 }}
          lifecycle:
            preStop: {sleep: {seconds: 5}}  # The API server goes on calling a pod until it has left the Service.
          resources: {{ toJson $webhook.resources }}
          {{- include "securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/dra-extender, readOnly: true}
            - {name: tls, mountPath: {{ ternary "/etc/tls" "/tmp" (not (empty $existing)) }}}
      volumes:
        - name: config
          configMap: {name: dra-extender}
        - name: tls
          {{- if $existing }}
          secret: {secretName: {{ $existing | quote }}}
          {{- else }}
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
          {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  # Webhooks run in the order of these names. A sidecar added after our figure would make the pod invalid.
  name: zz-dra-extender
  labels:
    {{- include "webhookLabels" . | nindent 4 }}
  # Without the enforcer's annotation, AKS edits the namespaceSelector, and Helm fails each upgrade on the conflict.
  annotations: {{ merge (deepCopy $webhook.annotations) (dict "admissions.enforcer/disabled" "true") | toJson }}
webhooks:
  - name: pods.dra-extender.webhook
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 3
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: dra-extender-webhook, namespace: {{ .Release.Namespace | quote }}, path: /mutate}
      {{- if and $existing $webhook.certificate.caBundle }}
      caBundle: {{ $webhook.certificate.caBundle | b64enc }}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    namespaceSelector:
      {{- with $webhook.namespaceLabels }}
      matchLabels:
        {{- range $key, $value := . }}
        {{ $key | quote }}: {{ $value | toString | quote }}
        {{- end }}
      {{- end }}
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ append $webhook.exemptNamespaces .Release.Namespace | toJson }}}
    {{- if ne $webhook.route "all" }}
    matchConditions:
      - name: has-claims-or-extended-resources-or-a-gang
        expression: >-
          size(object.spec.?resourceClaims.orValue([])) > 0
          || has(object.spec.schedulingGroup) || has(object.spec.workloadRef)
          || ["dra-extender/gang", "dra-extender/gang-size",
              "dra-extender/preferred-topology", "dra-extender/required-topology",
              "gang.scheduling.koordinator.sh/name", "jobset.sigs.k8s.io/jobset-name",
              "kueue.x-k8s.io/pod-group-name", "leaderworkerset.sigs.k8s.io/name",
              "pod-group.scheduling.sigs.k8s.io", "pod-group.scheduling.sigs.k8s.io/name",
              "scheduling.x-k8s.io/pod-group", "training.kubeflow.org/job-name"].exists(key,
            key in object.metadata.?labels.orValue({}) || key in object.metadata.?annotations.orValue({}))
          || (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
            c.?resources.?limits.orValue({}).exists(name, name.contains("/"))
            || c.?resources.?requests.orValue({}).exists(name, name.contains("/")))
    {{- end }}
{{- end }}
