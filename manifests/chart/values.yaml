# secondScheduler: a Deployment of kube-scheduler with the extender beside it.
# selfManaged: the webhook, and the permissions for the static pod in manifests/self-managed.
# webhookOnly: the webhook, with no scheduler and no extender.
mode: secondScheduler

# Renders the Namespace too. With Helm itself, use --create-namespace instead.
createNamespace: false

# The spec.schedulerName of the pods to place.
schedulerName: dra-extender
replicas: 2

extender:
  # false is the emergency exit: the same scheduler name and Lease, with no extender.
  enabled: true
  # Change, refuse and evict no pod, and report what would have been done. It covers the webhook and `admission` too.
  observe: false
  # No image is published: build the Dockerfile, push it, and name it here.
  image:
    repository: dra-extender
    tag: ""  # Default: the chart's appVersion.
    digest: ""  # As in sha256:....
    pullPolicy: IfNotPresent
  logLevel: info
  # false is faster, and leaves scoring to the scheduler, which sees only mirrored claims, and neither health nor packing.
  prioritize: true
  weight: 3
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

scheduler:
  image:
    repository: registry.k8s.io/kube-scheduler
    tag: ""  # Default: the cluster's version.
    digest: ""
  # Must agree with the API server's, as in {DRAConsumableCapacity: true}. Where the API server serves Kubernetes' own
  # gangs, GenericWorkload and GangScheduling are on unless you set them.
  featureGates: {}
  # More of its profile, such as plugins or percentageOfNodesToScore.
  profile: {}
  # Arguments by plugin, as in {PodTopologySpread: {defaultingType: System}}.
  pluginArgs: {}
  # Its rate of calls to the API server. Each new claim costs it two writes, and a gang binds only when all are done.
  clientConnection: {qps: 500, burst: 1000}
  extraArgs: []
  resources:
    requests: {cpu: 250m, memory: 256Mi}

# Mirrors new pods' claims into pod-level requests, and routes them. It uses the extender's image and log level.
webhook:
  enabled: true
  # The webhook alone observes: it changes no pod, and warns of what it would change.
  observe: false
  # Which of the default scheduler's pods go to ours: all, claims or none. Only secondScheduler routes any.
  # With all, pods also tolerate admission.poolTaint. With the others, two schedulers fill the same nodes.
  route: all
  # While our scheduler or its extender is down, leave new pods with the default scheduler.
  # It has no effect where admission.validate would deny those pods.
  divertWhenDown: true
  replicas: 2
  # A private GKE control plane reaches only 443 and 10250 of a pod: use 10250 there.
  port: 9443
  metricsPort: 8889
  # For a control plane that cannot reach pods, as on EKS with another network plugin. Both ports must be free on the node.
  hostNetwork: false
  # Only namespaces with these labels. Empty means all but the exempt ones and our own.
  namespaceLabels: {}
  exemptNamespaces: [kube-system, kube-public, kube-node-lease]
  # For the MutatingWebhookConfiguration, as in {cert-manager.io/inject-ca-from: NAMESPACE/CERTIFICATE}.
  annotations: {}
  # By default the webhook makes and rotates its own.
  certificate:
    # A Secret with tls.crt and tls.key, for dra-extender-webhook.NAMESPACE.svc.
    existingSecret: ""
    # The PEM of the CA that signed it, unless an annotation injects that.
    caBundle: ""
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 768Mi}

# The policy file. A change takes effect without a restart. gpu.yaml has the settings for GPUs.
# While all pods are routed, preemption.victimSchedulers is [default-scheduler] unless you set it.
policy:
  version: 1

faultHandler:
  # Who may run `quarantine` and nothing else, as in [{kind: ServiceAccount, name: dcgm-handler, namespace: monitoring}].
  subjects: []

imagePullSecrets: []
nodeSelector: {}
tolerations: []
# Unless this has a podAntiAffinity, replicas prefer different nodes.
affinity: {}
# An existing PriorityClass. By default the chart makes one.
priorityClassName: ""
# For every pod, and every object in our namespace.
commonLabels: {}
podLabels: {}
podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "8889"

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: {enabled: false, labels: {}, interval: 30s}
  prometheusRule: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's sidecar. Its default label is grafana_dashboard: "1".
  dashboard: {enabled: false, labels: {}}

networkPolicy:
  # Admit only calls to the webhook and to the metrics.
  enabled: false
  # The peers that may read the metrics. Empty means all.
  metricsFrom: []

admission:
  # The key of the NoSchedule taint on the nodes that only our scheduler should fill.
  poolTaint: dra-extender/pool
  # Refuse pods that have claims, or tolerate that taint by its key, but name another scheduler.
  validate: false
  # To see first whom that would refuse, use [Warn, Audit].
  validationActions: [Deny]
  exemptNamespaces: [kube-system]
  # Set our scheduler and that toleration in namespaces labelled dra-extender/schedule=true.
  mutate: false
