"""The kube-scheduler configuration that calls these verbs correctly."""

from policy.model.fields import Json
from policy.queue import backoff

DEFAULT_URL = "http://127.0.0.1:8888"
DEFAULT_WEIGHT = 3
"""Less lets the scheduler prefer nodes that claims have filled; more overrides preferred affinity."""
CLIENT_RATE: Json = {"qps": 500, "burst": 1000}
"""Each new claim costs the scheduler two writes. At its default of 50 a second, a gang of 512 would wait 20 s."""


def extender(url: str = DEFAULT_URL, weight: int = DEFAULT_WEIGHT, tls: Json | None = None) -> Json:
    return {
        "urlPrefix": url,
        "filterVerb": "filter",
        "prioritizeVerb": "prioritize",
        "bindVerb": "bind",
        "preemptVerb": "preempt",
        "weight": weight,
        "nodeCacheCapable": True,
        "ignorable": False,  # Otherwise the default binder binds the pods that we refuse.
        "httpTimeout": "60s",  # A gang's bind calls stay open until all its members have arrived.
        **({"enableHTTPS": True, "tlsConfig": tls} if tls else {}),
    }


def scheduler(name: str, extenders: list[Json], kubeconfig: str | None = None, leader_elect: bool = True) -> Json:
    """A second scheduler needs a Lease of its own, or it would contend with the default one."""
    election: Json = {"leaderElect": leader_elect}
    if leader_elect and name != "default-scheduler":
        election |= {"resourceNamespace": "dra-extender", "resourceName": name}
    return {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": ({"kubeconfig": kubeconfig} if kubeconfig else {}) | CLIENT_RATE,
        "leaderElection": election,
        **({"podMaxBackoffSeconds": backoff.MAX_SECONDS} if extenders else {}),
        "profiles": [{"schedulerName": name}],
        "extenders": extenders,
    }
