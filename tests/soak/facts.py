"""How the oracle reads an object, and how long it allows for things to happen."""

PLAN = "dra-extender/PreemptionPlanned"
OURS, STOCK, GUARDED = "dra-extender", "default-scheduler", {"app": "guarded"}
GANG_SIZE = "dra-extender/gang-size"
RACE_SECONDS = 3
"""A pod that the default scheduler bound this recently may not have reached the extender."""
NOTICE_SECONDS = 10
"""How long a fact may take to reach the extender, across a restart too."""
LONGEST_GRACE = 3
"""A higher priority that takes a victim's room is nominated only once the victim has gone."""


def name_of(obj):
    return obj["metadata"]["name"]


def uid_of(obj):
    return obj["metadata"]["uid"]


def node_of(pod):
    return pod["spec"].get("nodeName", "")


def priority_of(pod):
    return pod["spec"]["priority"]


def is_ours(pod):
    """The others were made while the webhook was down. They are counted, and nothing is promised of them."""
    return pod["spec"]["schedulerName"] == OURS


def has_finished(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def is_live(pod):
    return not (has_finished(pod) or "deletionTimestamp" in pod["metadata"])


def gang_of(pod):
    """Every Job here is a gang, and no two have one name."""
    return pod["metadata"].get("labels", {}).get("job-name")


def is_ready(pod):
    return (
        condition(pod, "Ready") and pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
    )


def is_guarded(pod):
    return GUARDED.items() <= pod["metadata"].get("labels", {}).items()


def condition(pod, kind):
    return next((c for c in pod["status"].get("conditions", []) if (c["type"], c["status"]) == (kind, "True")), None)


def devices_in(claim):
    """Names tell the drivers apart: a GPU's begins with `gpu`."""
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])
    return [(result["pool"], result["device"]) for result in results]


def claimed_by(pod, kind="cpu"):
    """Each template is named for its kind and count, as in `gpus-2`."""
    templates = [ref["resourceClaimTemplateName"] for ref in pod["spec"].get("resourceClaims", [])]
    return sum(int(name.split("-")[1]) for name in templates if name.startswith(kind))


def size_of(pod):
    """The driver's claims are mirrored, so the container's request counts towards them."""
    return max(int(pod["spec"]["containers"][0]["resources"].get("requests", {}).get("cpu", 0)), claimed_by(pod))
