{{- $monitoring := .Values.monitoring | default dict }}
{{- if ($monitoring.podMonitor).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "metadataWith" (dict "root" . "name" "dra-extender" "labels" $monitoring.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [dra-extender, dra-extender-webhook]}
  podMetricsEndpoints:
    - {port: metrics, interval: {{ $monitoring.podMonitor.interval | default "30s" | quote }}}
{{- end }}
{{- if ($monitoring.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "metadataWith" (dict "root" . "name" "dra-extender" "labels" $monitoring.prometheusRule.labels) | nindent 2 }}
spec:
  {{- $scheduler := ternary "default-scheduler" .Values.schedulerName (eq .Values.mode "selfManaged") }}
  {{- $rules := .Files.Get "files/alerts.yaml" | replace "scheduler=\"dra-extender\"" (printf "scheduler=%q" $scheduler) | fromYaml }}
  groups:
    {{- range $rules.groups }}
    - name: {{ .name }}
      rules:
        {{- range .rules }}
        {{- if not (and (eq $.Values.mode "webhookOnly") (eq .alert "DraExtenderNoLeader")) }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
    {{- end }}
{{- end }}
{{- if ($monitoring.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $labels := $monitoring.dashboard.labels | default (dict "grafana_dashboard" "1") }}
  {{- include "metadataWith" (dict "root" . "name" "dra-extender-dashboard" "labels" $labels) | nindent 2 }}
data:
  dra-extender.json: {{ .Files.Get "files/grafana-dashboard.json" | quote }}
{{- end }}
