apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
  qps: 500
  burst: 1000
leaderElection:
  leaderElect: true
podMaxBackoffSeconds: 5
profiles:
- schedulerName: default-scheduler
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
