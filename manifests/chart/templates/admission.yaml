{{- $taint := .Values.admission.poolTaint | quote }}
{{- $scheduler := .Values.schedulerName | quote }}
{{- $exempt := append .Values.admission.exemptNamespaces .Release.Namespace }}
{{- if .Values.admission.validate }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: dra-extender
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson $exempt }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  matchConditions:
    # By who asks, as anyone can write an ownerReference.
    - name: not-a-daemonset-or-mirror-pod
      expression: >-
        !(request.userInfo.username in
          ["system:serviceaccount:kube-system:daemon-set-controller", "system:kube-controller-manager"]
          && object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == "DaemonSet"))
        && !("system:nodes" in request.userInfo.groups)
    # A pending pod can be given the toleration later.
    - name: new-or-gaining-tolerations
      expression: >-
        oldObject == null || (!has(oldObject.spec.nodeName)
          && object.spec.?tolerations.orValue([]) != oldObject.spec.?tolerations.orValue([]))
  variables:
    - name: ours
      expression: object.spec.schedulerName == {{ $scheduler }} && !has(object.spec.nodeName)
  validations:
    - expression: variables.ours || size(object.spec.?resourceClaims.orValue([])) == 0
      message: a pod with resourceClaims must be placed by schedulerName {{ .Values.schedulerName }}
    - expression: >-
        variables.ours || !object.spec.?tolerations.orValue([]).exists(t,
          t.?key.orValue("") == {{ $taint }} && t.?effect.orValue("") in ["", "NoSchedule"])
      message: a pod that tolerates {{ .Values.admission.poolTaint }} must be placed by schedulerName {{ .Values.schedulerName }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: dra-extender
spec:
  policyName: dra-extender
  validationActions: {{ include "validationActions" . }}
{{- end }}
{{- if and .Values.admission.mutate (not .Values.extender.observe) }}
{{- $version := ternary "v1" "v1beta1" (semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version) }}
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: dra-extender
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchLabels: {dra-extender/schedule: "true"}
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson $exempt }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: unplaced-and-with-no-other-scheduler
      expression: object.spec.schedulerName in ["default-scheduler", {{ $scheduler }}] && !has(object.spec.nodeName)
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [JSONPatch{op: "add", path: "/spec/schedulerName", value: {{ $scheduler }}}]
          + (has(object.spec.tolerations) ? [] : [JSONPatch{op: "add", path: "/spec/tolerations", value: []}])
          + [JSONPatch{op: "add", path: "/spec/tolerations/-",
              value: {"key": {{ $taint }}, "operator": "Exists", "effect": "NoSchedule"}}]
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: dra-extender
spec:
  policyName: dra-extender
{{- end }}
