"""The webhook's decisions with no cluster: its cache is filled by hand, and its patch is applied to the pod."""

import base64
import copy
import json

from extender.cache.cluster import Cluster
from extender.sandbox import objects
from extender.telemetry.metrics import WebhookMetrics
from extender.webhook.cache import AdmissionCache
from extender.webhook.mutate import Mutator, Options
from policy.config import settings


class Admitter:
    problem, reloading = "", False

    def __init__(self, *made, policy=None, **options):
        self.cache = AdmissionCache(
            self, Cluster(settings.parse_policy(json.dumps({"version": 1, **(policy or {})}).encode()))
        )
        self.metrics = WebhookMetrics(lambda: True)
        self.mutator = Mutator(self.cache, self, self.metrics, Options(**options))
        self.on_server = {}
        self.put({"kind": "Namespace", "metadata": {"name": "default"}}, *made)

    def put(self, *made):
        sinks = {kind.name: (kind, sink) for kind, sink in self.cache.sinks.items()}
        for raw in made:
            if raw["kind"] in sinks:
                kind, sink = sinks[raw["kind"]]
                sink.put(kind.key(raw["metadata"]), kind.parse(raw))

    def cache_problem(self):
        return self.problem

    async def find(self, where):
        return self.on_server.get(where.rpartition("/")[2])

    async def admit(self, pod):
        """The pod afterwards, and the warnings."""
        request = {"uid": "u", "kind": {"kind": "Pod"}, "operation": "CREATE", "namespace": "default", "object": pod}
        response = (await self.mutator.review({"request": copy.deepcopy(request)}))["response"]
        assert response["allowed"]
        pod = copy.deepcopy(pod)
        for operation in json.loads(base64.b64decode(response.get("patch", "W10="))):
            _, section, key = operation["path"].split("/")
            pod[section].pop(key) if operation["op"] == "remove" else pod[section].update({key: operation["value"]})
        return pod, " ".join(response.get("warnings", []))


def container(name, requests=None, limits=None, claims=(), **more):
    resources = {"requests": requests or {}, "limits": limits or {}, "claims": [{"name": claim} for claim in claims]}
    return {"name": name, "image": objects.IMAGE, "resources": resources, **more}


def utilisation(resource):
    target = {"type": "Utilization", "averageUtilization": 80}
    return {"type": "Resource", "resource": {"name": resource, "target": target}}


def hpa(*metrics, name="web", namespace="default", **target):
    """It sizes the Deployment of its own name, unless `target` says otherwise."""
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": name} | target
    return {
        "apiVersion": "autoscaling/v2",
        "kind": "HorizontalPodAutoscaler",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"scaleTargetRef": target, "maxReplicas": 10, "metrics": list(metrics)},
    }
