# A static pod: copy it to /etc/kubernetes/manifests on every control-plane node.
apiVersion: v1
kind: Pod
metadata:
  name: dra-extender
  namespace: kube-system
  labels:
    app.kubernetes.io/name: dra-extender
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8889"
spec:
  hostNetwork: true  # The scheduler calls it on the node's loopback, and its host name is the Lease's holder.
  priorityClassName: system-node-critical
  terminationGracePeriodSeconds: 60
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: extender
      image: dra-extender:0.4.0
      args:
        - serve
        - --kubeconfig=/etc/dra-extender/kubeconfig
        - --policy=/etc/dra-extender/policy.yaml
        - --namespace=dra-extender
        - --follow-lease=kube-system/kube-scheduler
        - --scheduler-name=default-scheduler
        - --scheduler-timeout=60  # The httpTimeout in scheduler.yaml.
      ports:
        - {name: metrics, containerPort: 8889}
      livenessProbe:
        httpGet: {host: 127.0.0.1, path: /healthz, port: 8888}
        initialDelaySeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {host: 127.0.0.1, path: /readyz, port: 8888}
        periodSeconds: 5
        timeoutSeconds: 5
      resources:
        requests: {cpu: 250m, memory: 256Mi}
        limits: {memory: 1Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: config, mountPath: /etc/dra-extender, readOnly: true}
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: config
      hostPath: {path: /etc/kubernetes/dra-extender, type: Directory}
    - name: tmp  # The client unpacks a kubeconfig's embedded certificates here.
      emptyDir: {medium: Memory, sizeLimit: 16Mi}
