# Rendered from manifests/chart by `make manifests`. Set its images before applying it.
---
# Source: dra-extender/templates/config.yaml
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: dra-extender
value: 1000000000
description: The scheduler that dra-extender's pods depend on.

---
# Source: dra-extender/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender
    pod-security.kubernetes.io/enforce: restricted

---
# Source: dra-extender/templates/deployment.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dra-extender
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: dra-extender
---
# Source: dra-extender/templates/webhook.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dra-extender-webhook
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender-webhook
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: dra-extender-webhook
---
# Source: dra-extender/templates/scheduler-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dra-extender
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender
---
# Source: dra-extender/templates/webhook-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dra-extender-webhook
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender-webhook
---
# Source: dra-extender/templates/webhook.yaml
# The webhook fills it. With no data here, an upgrade or a sync leaves the certificate alone.
apiVersion: v1
kind: Secret
metadata:
  name: dra-extender-webhook
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender-webhook
type: Opaque
---
# Source: dra-extender/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: dra-extender
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender
data:
  scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    leaderElection:
      leaderElect: true
      resourceNamespace: "dra-extender"
      resourceName: dra-extender
    podMaxBackoffSeconds: 5
    clientConnection: {"burst":1000,"qps":500}
    profiles:
      - schedulerName: dra-extender
    extenders:
      - urlPrefix: http://127.0.0.1:8888
        filterVerb: filter
        prioritizeVerb: prioritize
        bindVerb: bind
        preemptVerb: preempt
        weight: 3
        nodeCacheCapable: true
        ignorable: false
        httpTimeout: 60s
  policy.yaml: |
    preemption:
      victimSchedulers:
      - default-scheduler
    version: 1
---
# Source: dra-extender/templates/extender-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dra-extender
rules:
  # The ledger.
  - {apiGroups: [""], resources: [nodes, pods, resourcequotas], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceclaims, resourceslices]
    verbs: [list, watch]
  # The scheduler's other filters, for nodes that it has not offered.
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers, csinodes, storageclasses], verbs: [list, watch]}
  # Whether an eviction would fail a Job.
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
  # The objects that declare gangs. A rule for a kind that is not installed does no harm.
  - {apiGroups: [scheduling.k8s.io], resources: [podgroups, workloads], verbs: [list, watch]}
  - {apiGroups: [scheduling.x-k8s.io, scheduling.sigs.k8s.io], resources: [podgroups], verbs: [list, watch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs, pytorchjobs], verbs: [list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [list, watch]}
  # Bind.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  # The annotation, the status entries, nominations and preemption. This subresource cannot change a pod's spec.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events, pods/eviction], verbs: [create]}
  # Freeing a refused pod's claims, and allocating placeholders. From 1.36 that needs both.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch]}
  # Quarantine, where DeviceTaintRules are the method.
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [create, patch, delete]}
---
# Source: dra-extender/templates/webhook-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dra-extender-webhook
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaims, resourceclaimtemplates], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  # Which pods must be left unmirrored.
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
  - {apiGroups: [autoscaling.k8s.io], resources: [verticalpodautoscalers], verbs: [list, watch]}
  - {apiGroups: ["*"], resources: ["*/scale"], verbs: [get]}
  # The Event on an autoscaler that came after its pods.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [zz-dra-extender]
    verbs: [get, patch]
---
# Source: dra-extender/templates/extender-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dra-extender
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dra-extender}
subjects:
  - {kind: ServiceAccount, name: dra-extender, namespace: "dra-extender"}
---
# Source: dra-extender/templates/scheduler-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dra-extender-kube-scheduler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kube-scheduler"}
subjects:
  - {kind: ServiceAccount, name: dra-extender, namespace: "dra-extender"}
---
# Source: dra-extender/templates/scheduler-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dra-extender-volume-scheduler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:volume-scheduler"}
subjects:
  - {kind: ServiceAccount, name: dra-extender, namespace: "dra-extender"}
---
# Source: dra-extender/templates/webhook-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dra-extender-webhook
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dra-extender-webhook}
subjects:
  - {kind: ServiceAccount, name: dra-extender-webhook, namespace: "dra-extender"}
---
# Source: dra-extender/templates/extender-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dra-extender
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [dra-extender], verbs: [list, watch]}
  # The Lease by which the webhook knows that we are ready.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [dra-extender-ready], verbs: [patch]}
  # Quarantine, where placeholders are the method.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [create, patch, delete]}
---
# Source: dra-extender/templates/scheduler-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: dra-extender-scheduler, namespace: "dra-extender"}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [dra-extender], verbs: [get, update]}
---
# Source: dra-extender/templates/webhook-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dra-extender-webhook
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender-webhook
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [dra-extender-webhook], verbs: [get, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [dra-extender, dra-extender-ready], verbs: [get]}
---
# Source: dra-extender/templates/extender-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dra-extender
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dra-extender}
subjects:
  - {kind: ServiceAccount, name: dra-extender, namespace: "dra-extender"}

---
# Source: dra-extender/templates/scheduler-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: dra-extender-authentication, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects:
  - {kind: ServiceAccount, name: dra-extender, namespace: "dra-extender"}
---
# Source: dra-extender/templates/scheduler-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: dra-extender-scheduler, namespace: "dra-extender"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dra-extender-scheduler}
subjects:
  - {kind: ServiceAccount, name: dra-extender, namespace: "dra-extender"}

---
# Source: dra-extender/templates/webhook-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: dra-extender-webhook
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender-webhook
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: dra-extender-webhook}
subjects:
  - {kind: ServiceAccount, name: dra-extender-webhook, namespace: "dra-extender"}

---
# Source: dra-extender/templates/webhook.yaml
apiVersion: v1
kind: Service
metadata:
  name: dra-extender-webhook
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender-webhook
spec:
  selector:
    app.kubernetes.io/name: dra-extender-webhook
  ports:
    - {name: https, port: 443, targetPort: 9443}
---
# Source: dra-extender/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dra-extender
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: dra-extender
  template:
    metadata:
      labels:
        app.kubernetes.io/name: dra-extender
      annotations:
        # The scheduler reads its configuration only at start. The extender reloads its policy.
        checksum/scheduler: f2e1ccb578bf51e2a258901a54df83830d246fd5cd0cf737b07bc333fb12b40d
        prometheus.io/port: "8889"
        prometheus.io/scrape: "true"
    spec:
      schedulerName: default-scheduler  # Never our own, or nothing could start us.
      imagePullSecrets: []
      nodeSelector: {}
      tolerations: []
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      serviceAccountName: dra-extender
      priorityClassName: "dra-extender"
      terminationGracePeriodSeconds: 60
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: dra-extender
      containers:
        - name: kube-scheduler
          image: "registry.k8s.io/kube-scheduler:v1.34.3"
          command:
            - kube-scheduler
            - --config=/etc/dra-extender/scheduler.yaml
            - --feature-gates=SchedulerPopFromBackoffQ=false
          livenessProbe:
            httpGet: {path: /livez, port: 10259, scheme: HTTPS}
            initialDelaySeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: 10259, scheme: HTTPS}
            timeoutSeconds: 5
          resources: {"requests":{"cpu":"250m","memory":"256Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/dra-extender, readOnly: true}
        - name: extender
          image: "dra-extender:0.4.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --policy=/etc/dra-extender/policy.yaml
            - --scheduler-name=dra-extender
            - --scheduler-timeout=60  # Its httpTimeout.
            - --follow-lease=dra-extender/dra-extender
            - --ready-lease=dra-extender/dra-extender-ready
            - --log-level=info
          ports:
            - {name: metrics, containerPort: 8889}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {"limits":{"memory":"1Gi"},"requests":{"cpu":"250m","memory":"256Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/dra-extender, readOnly: true}
      volumes:
        - name: config
          configMap: {name: dra-extender}

---
# Source: dra-extender/templates/webhook.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dra-extender-webhook
  namespace: "dra-extender"
  labels:
    app.kubernetes.io/name: dra-extender-webhook
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: dra-extender-webhook
  template:
    metadata:
      labels:
        app.kubernetes.io/name: dra-extender-webhook
      annotations: {"prometheus.io/port":"8889","prometheus.io/scrape":"true"}
    spec:
      schedulerName: default-scheduler  # Never our own, or nothing could start us.
      imagePullSecrets: []
      nodeSelector: {}
      tolerations: []
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      serviceAccountName: dra-extender-webhook
      priorityClassName: "dra-extender"
      terminationGracePeriodSeconds: 60
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: dra-extender-webhook
      containers:
        - name: webhook
          image: "dra-extender:0.4.0"
          imagePullPolicy: IfNotPresent
          args:
            - webhook
            - --policy=/etc/dra-extender/policy.yaml
            - --log-level=info
            - --tls-secret=dra-extender-webhook
            - --configuration=zz-dra-extender
            - --scheduler-name=dra-extender
            - --route-all
            - --pool-taint=dra-extender/pool
            - --scheduler-lease=dra-extender/dra-extender-ready
          ports:
            - {name: https, containerPort: 9443}
            - {name: metrics, containerPort: 8889}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: {sleep: {seconds: 5}}  # The API server goes on calling a pod until it has left the Service.
          resources: {"limits":{"memory":"768Mi"},"requests":{"cpu":"100m","memory":"192Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/dra-extender, readOnly: true}
            - {name: tls, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: dra-extender}
        - name: tls
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
---
# Source: dra-extender/templates/webhook.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  # Webhooks run in the order of these names. A sidecar added after our figure would make the pod invalid.
  name: zz-dra-extender
  labels:
    app.kubernetes.io/name: dra-extender-webhook
  # Without the enforcer's annotation, AKS edits the namespaceSelector, and Helm fails each upgrade on the conflict.
  annotations: {"admissions.enforcer/disabled":"true"}
webhooks:
  - name: pods.dra-extender.webhook
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 3
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: dra-extender-webhook, namespace: "dra-extender", path: /mutate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: ["kube-system","kube-public","kube-node-lease","dra-extender"]}
