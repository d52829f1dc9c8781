{{- if (.Values.networkPolicy).enabled }}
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
    - ports: [{port: 9443, protocol: TCP}]
    - ports: [{port: 8889, protocol: TCP}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
