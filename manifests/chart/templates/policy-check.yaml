{{- /* The schema cannot check CEL or a mapping, so a policy that has any is tried before it replaces the old one. */}}
{{- $policy := .Values.policy | default dict }}
{{- if and .Values.extender.enabled (ne .Values.mode "selfManaged") (or $policy.drivers ($policy.quota).deviceClassMappings ($policy.scoring).resources $policy.reserve) }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "metadataWith" (dict "root" . "name" "dra-extender-policy-check") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata:
      annotations:
        policy: {{ include "policy" . | quote }}
        node: '{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "example"}}'  # The command needs a cluster to read.
    spec:
      {{- include "placement" . | nindent 6 }}
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: check
          {{- include "image" . | nindent 10 }}
          args: [nodes, --policy=/etc/dra-extender/policy.yaml, --filename=/etc/dra-extender/node.json]
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {requests: {cpu: 50m, memory: 128Mi}}
          {{- include "securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: policy, mountPath: /etc/dra-extender, readOnly: true}
      volumes:
        - name: policy
          downwardAPI:
            items:
              - {path: policy.yaml, fieldRef: {fieldPath: "metadata.annotations['policy']"}}
              - {path: node.json, fieldRef: {fieldPath: "metadata.annotations['node']"}}
{{- end }}
