{{- if (.Values.networkPolicy).enabled }}
{{- $webhook := include "webhook" . | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "metadata" . | nindent 2 }}
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [dra-extender, dra-extender-webhook]}
  policyTypes: [Ingress]
  ingress:
    # No selector can name the API server, which calls the webhook.
    - ports: [{port: {{ $webhook.port }}, protocol: TCP}]
    - ports: [{port: 8889, protocol: TCP}{{ if ne (int $webhook.metricsPort) 8889 }}, {port: {{ $webhook.metricsPort }}, protocol: TCP}{{ end }}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
