{{- if .Values.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace | quote }}
  labels:
    {{- include "labels" . | nindent 4 }}
    pod-security.kubernetes.io/enforce: restricted
{{- end }}
