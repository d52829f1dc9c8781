{{- $webhook := include "webhook" . | fromYaml }}
{{- if and (eq .Values.mode "webhookOnly") (not $webhook.enabled) }}
{{- fail "mode webhookOnly needs webhook.enabled=true" }}
{{- end }}
{{- if or (eq .Values.mode "secondScheduler") $webhook.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "metadata" . | nindent 2 }}
data:
  {{- if eq .Values.mode "secondScheduler" }}
  scheduler.yaml: |
    {{- include "schedulerConfig" . | nindent 4 }}
  {{- end }}
  policy.yaml: |
    {{- include "policy" . | nindent 4 }}
{{- if not .Values.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: dra-extender
value: 1000000000
description: The scheduler that dra-extender's pods depend on.
{{- end }}
{{- end }}
