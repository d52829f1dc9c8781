{{- if eq .Values.mode "secondScheduler" }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "labels" . | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "podLabels" (dict "root" . "name" "dra-extender") | nindent 8 }}
      annotations:
        # The scheduler reads its configuration only at start. The extender reloads its policy.
        checksum/scheduler: {{ include "schedulerConfig" . | sha256sum }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "podSpec" (dict "root" . "name" "dra-extender") | nindent 6 }}
      containers:
        - name: kube-scheduler
          image: {{ include "schedulerImage" . | quote }}
          command:
            - kube-scheduler
            - --config=/etc/dra-extender/scheduler.yaml
            {{- range $gate, $on := include "featureGates" . | fromYaml }}
            - --feature-gates={{ $gate }}={{ $on }}
            {{- end }}
            {{- range .Values.scheduler.extraArgs }}
            - {{ quote . }}
            {{- end }}
          livenessProbe:
            httpGet: {path: /livez, port: 10259, scheme: HTTPS}
            initialDelaySeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: 10259, scheme: HTTPS}
            timeoutSeconds: 5
          resources: {{ toJson .Values.scheduler.resources }}
          {{- include "securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/dra-extender, readOnly: true}
        {{- with .Values.extender }}
        {{- if .enabled }}
        - name: extender
          {{- include "image" $ | nindent 10 }}
          args:
            - serve
            - --policy=/etc/dra-extender/policy.yaml
            - --scheduler-name={{ $.Values.schedulerName }}
            - --scheduler-timeout=60  # Its httpTimeout.
            - --follow-lease={{ $.Release.Namespace }}/dra-extender
            - --ready-lease={{ $.Release.Namespace }}/dra-extender-ready
            - --log-level={{ .logLevel }}
            {{- if .observe }}
            - --observe
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8889}
          {{- include "probes" . | nindent 10 }}
          resources: {{ toJson .resources }}
          {{- include "securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/dra-extender, readOnly: true}
        {{- end }}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: dra-extender}
{{- end }}
