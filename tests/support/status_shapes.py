"""Makes a server without the status field keep it in one shape, as a 1.36 or 1.37 server with the gate on would.

The entries are stored in an annotation of the real pod, so they pass through its watch like any field.
"""

import json

from aiohttp import web

from policy.model.claim_statuses import FIELD

STORE = "test.example.com/entries"
KEPT = {"1.36": ("resources",), "1.37": ("mapping", "overhead")}


def keep_shape(proxy, shape):
    def rewrite_request(request, body):
        if request.method != "PATCH" or FIELD.encode() not in body:
            return body
        patch = json.loads(body)
        known = ("resourceClaimName", "containers", *KEPT[shape])
        pruned = [{key: value for key, value in e.items() if key in known} for e in patch["status"].pop(FIELD)]
        if shape == "1.36" and not all(entry.get("containers") and entry.get("resources") for entry in pruned):
            return web.json_response({"message": "containers and resources are required"}, status=422)
        patch["metadata"]["annotations"] = {STORE: json.dumps(pruned)}
        return json.dumps(patch).encode()

    def rewrite_object(obj):
        if stored := obj.get("metadata", {}).get("annotations", {}).pop(STORE, None):
            obj["status"][FIELD] = json.loads(stored)

    proxy.rewrite_request, proxy.rewrite_object = rewrite_request, rewrite_object
    return proxy
