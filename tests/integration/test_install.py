"""The chart and manifests, on the real API server and scheduler."""

import json
import subprocess
from itertools import count

import pytest
import yaml

from extender.kube import api as calls
from extender.kube.errors import ApiError
from extender.sandbox import objects
from extender.sandbox.client import Client, path_of, until
from extender.verbs import configuration
from policy.queue import backoff
from tests.integration.test_pod_groups import group
from tests.support import chart
from tests.support.cluster import LABEL
from tests.support.sandbox import HOME, MINOR, SHORT_OF_CPU

SELF_MANAGED = chart.MANIFESTS / "self-managed"
POOL = {"key": "dra-extender/pool", "operator": "Exists", "effect": "NoSchedule"}


def scheduler_config(objects):
    return yaml.safe_load(chart.only(objects, "ConfigMap")["data"]["scheduler.yaml"])


def container(objects, name):
    pods = [obj["spec"]["template"]["spec"] for obj in objects if obj["kind"] == "Deployment"]
    return next((c for pod in pods for c in pod["containers"] if c["name"] == name), None)


def apply(cluster, objects, strict=True, registers=False):
    """Returns the warnings, which are errors if `strict`. The chart's webhook is called only if it `registers`."""
    objects = [obj for obj in objects if registers or obj["metadata"]["name"] != chart.CONFIGURATION]
    command = [cluster.sandbox.bin / "kubectl", f"--kubeconfig={cluster.sandbox.kubeconfig}", "apply", "--filename=-"]
    command += [f"--cache-dir={cluster.sandbox.directory}", "--server-side", "--force-conflicts"]
    command += [f"--warnings-as-errors={strict}"]
    applied = subprocess.run(command, input=yaml.safe_dump_all(objects), text=True, stderr=subprocess.PIPE)
    assert applied.returncode == 0, applied.stderr
    return applied.stderr


async def start_shipped(cluster, config, extender_args, user, scheduler_user, gates=""):
    """With the shipped arguments and configuration, but for paths and ports."""
    if extender_args:
        flags = [arg for arg in extender_args[1:] if not arg.startswith(("--policy", "--kubeconfig"))]
        await cluster.start_extender(*flags, user=user)
        config["extenders"][0]["urlPrefix"] = cluster.extender.url
    config["clientConnection"].pop("kubeconfig", None)
    cluster.start_scheduler(config=config, kubeconfig=cluster.sandbox.write_kubeconfig(scheduler_user), gates=gates)


def test_install_yaml_is_what_the_chart_renders():
    assert (chart.MANIFESTS / "install.yaml").read_text() == chart.HEADER + chart.render_text()


def test_the_shipped_scheduler_configurations_are_what_the_command_prints():
    extenders = [configuration.extender()]
    assert scheduler_config(chart.installed()) == configuration.scheduler(HOME, extenders)
    default = configuration.scheduler("default-scheduler", extenders, "/etc/kubernetes/scheduler.conf")
    assert yaml.safe_load((SELF_MANAGED / "scheduler.yaml").read_text()) == default


def test_the_extender_is_told_its_schedulers_name_and_timeout():
    rendered = chart.render("schedulerName=ours")
    (static_pod,) = chart.load((SELF_MANAGED / "dra-extender.yaml").read_text())
    for config, extender in (
        (scheduler_config(rendered), container(rendered, "extender")),
        (yaml.safe_load((SELF_MANAGED / "scheduler.yaml").read_text()), static_pod["spec"]["containers"][0]),
    ):
        name, timeout = config["profiles"][0]["schedulerName"], config["extenders"][0]["httpTimeout"].removesuffix("s")
        assert {f"--scheduler-name={name}", f"--scheduler-timeout={timeout}"} <= set(extender["args"])


def test_the_scheduler_image_follows_a_managed_clusters_version():
    image = container(chart.render(version="v1.36.2-gke.1200"), "kube-scheduler")["image"]
    assert image.endswith("/kube-scheduler:v1.36.2")


def test_the_workflow_passes_actionlint():
    workflow = chart.ROOT / ".github/workflows/ci.yaml"
    checked = subprocess.run([chart.tool("actionlint"), workflow], capture_output=True, text=True)
    assert (checked.returncode, checked.stdout) == (0, "")


async def test_the_default_install_places_pods_under_its_own_roles(own_cluster):
    cluster, installed = own_cluster, chart.installed()
    apply(cluster, installed)
    template = chart.only(installed, "Deployment")["spec"]["template"]
    own = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "own", "namespace": HOME}, "spec": template["spec"]}
    assert (await cluster.create(own))["spec"]["schedulerName"] == "default-scheduler"

    user = {"token": await cluster.token(HOME)}
    await start_shipped(cluster, scheduler_config(installed), container(installed, "extender")["args"], user, user)
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.burst(2)
    await cluster.fills({"n1": 8})

    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": "local"}
    storage = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
    await cluster.create(
        {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "local"}, **storage}
    )
    spec = size | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/data"}}
    volume = await cluster.create(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "v"}, "spec": spec}
    )
    await cluster.set_status(volume, {"phase": "Available"})
    spec, metadata = size | {"resources": {"requests": {"storage": "1Gi"}}}, {"name": "data", "namespace": "default"}
    wish = await cluster.create(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}
    )
    await cluster.add("stores", volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])

    async def chosen():
        return (await cluster.api.get(path_of(volume)))["spec"].get("claimRef")

    await until(chosen, "the scheduler to choose the volume")
    completed = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}  # As the volume controller would.
    await cluster.api.patch(path_of(wish), {"metadata": completed, "spec": {"volumeName": "v"}})
    await cluster.bound("stores")


@pytest.mark.skipif(MINOR != 36, reason="it uses 1.36's PodGroup API")
@pytest.mark.gates("gangs")
async def test_the_charts_scheduler_starts_kubernetes_own_gangs_with_no_value_set(own_cluster):
    cluster = own_cluster
    flags = ["--no-hooks", "--dry-run=server", "--take-ownership", f"--kubeconfig={cluster.sandbox.kubeconfig}"]
    rendered = chart.render(version=f"v1.{MINOR}.0", flags=flags)
    gates = ",".join(flag.partition("=")[2] for flag in container(rendered, "kube-scheduler")["command"][2:])
    assert "GangScheduling=true" in gates
    user = {"token": await cluster.token(HOME)}
    await start_shipped(cluster, scheduler_config(rendered), container(rendered, "extender")["args"], user, user, gates)
    await cluster.cpu_nodes("n1")
    member = await group(cluster, "crew", 2)
    for name in "ab":
        await cluster.add(name, claimed=4, **member)
    await cluster.fills({"n1": 8})


async def test_observing_runs_under_its_narrower_role(own_cluster):
    cluster, rendered = own_cluster, chart.render("extender.observe=true")
    apply(cluster, [obj for obj in rendered if not obj["kind"].endswith("Binding")])
    user, scheduler_user = {"token": await cluster.token()}, {"token": await cluster.token(HOME)}
    await start_shipped(
        cluster, scheduler_config(rendered), container(rendered, "extender")["args"], user, scheduler_user
    )
    await cluster.reaches("leader", 1)
    await cluster.cpu_nodes("n1", cpus=4)
    await cluster.burst(1)
    await cluster.fills({"n1": 8})
    assert await cluster.metric("would_refuse_total") == 1


async def test_the_emergency_exit_keeps_the_name_and_drops_the_extender(own_cluster):
    cluster, rendered = own_cluster, chart.render("extender.enabled=false")
    apply(cluster, rendered)
    assert container(rendered, "extender") is None
    await start_shipped(cluster, scheduler_config(rendered), None, None, {"token": await cluster.token(HOME)})
    await cluster.cpu_nodes("n1", cpus=4)
    await cluster.burst(1)
    await cluster.fills({"n1": 8})


async def test_helm_installs_upgrades_and_uninstalls(own_cluster):
    cluster = own_cluster
    for obj in chart.installed():
        if obj["kind"] not in ("Namespace", "Deployment"):
            await cluster.delete(obj)

    def helm(*args):
        command = [chart.helm(), *args, f"--namespace={HOME}", f"--kubeconfig={cluster.sandbox.kubeconfig}"]
        subprocess.run(command, check=True)

    helm("install", HOME, chart.MANIFESTS / "chart")
    helm("upgrade", HOME, chart.MANIFESTS / "chart", "--reuse-values", "--set=extender.enabled=false")
    where = path_of(chart.only(chart.installed(), "Deployment"))
    assert len((await cluster.api.get(where))["spec"]["template"]["spec"]["containers"]) == 1
    for leases in (2, 1):  # A leader that renews no Lease of its own is replaced by the first upgrade.
        helm("upgrade", HOME, chart.MANIFESTS / "chart", "--reset-values")
        assert json.dumps((await cluster.api.get(f"{where}-webhook"))["spec"]).count("--scheduler-lease") == leases
    helm("uninstall", HOME)
    assert await cluster.api.find(where) is None


async def test_the_self_managed_install_extends_the_default_scheduler(own_cluster):
    cluster = own_cluster
    (static_pod,) = chart.load((SELF_MANAGED / "dra-extender.yaml").read_text())
    apply(cluster, [*chart.render("mode=selfManaged"), static_pod])
    config = yaml.safe_load((SELF_MANAGED / "scheduler.yaml").read_text())
    user, scheduler_user = (cluster.sandbox.certified(name) for name in (HOME, "system:kube-scheduler"))
    await start_shipped(cluster, config, static_pod["spec"]["containers"][0]["args"], user, scheduler_user)
    await cluster.cpu_nodes("n1", cpus=5)  # The applied copy of the static pod lands here too.
    await cluster.place("claimer", claimed=4, scheduler="default-scheduler")
    await cluster.add("plain", 1, scheduler="default-scheduler")
    await cluster.rejected("plain", SHORT_OF_CPU)


async def test_kubeadm_applies_the_patch(cluster, tmp_path):
    kubeadm = cluster.sandbox.bin / "kubeadm"
    settings = [
        {
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"},
            "patches": {"directory": str(SELF_MANAGED / "patches")},
            "nodeRegistration": {"name": "cp", "criSocket": f"unix://{tmp_path}/none.sock"},
        },
        {"kind": "ClusterConfiguration", "kubernetesVersion": f"v1.{MINOR}.0", "certificatesDir": str(tmp_path)},
    ]
    (tmp_path / "kubeadm.yaml").write_text(
        yaml.safe_dump_all({"apiVersion": "kubeadm.k8s.io/v1beta4", **s} for s in settings)
    )
    command = [
        kubeadm,
        "init",
        "phase",
        "control-plane",
        "scheduler",
        f"--config={tmp_path / 'kubeadm.yaml'}",
        "--dry-run",
    ]
    subprocess.run(command, check=True, env={"KUBEADM_INIT_DRYRUN_DIR": str(tmp_path)}, stdout=subprocess.DEVNULL)
    (written,) = tmp_path.rglob("kube-scheduler.yaml")
    spec = yaml.safe_load(written.read_text())["spec"]
    path = "/etc/kubernetes/dra-extender-scheduler.yaml"
    assert spec["containers"][0]["command"][-2:] == [f"--config={path}", f"--feature-gates={backoff.FEATURE_GATES}"]
    assert path in json.dumps(spec["containers"][0]["volumeMounts"]) and path in json.dumps(spec["volumes"])


@pytest.mark.gates("mutating")
async def test_the_admission_policies_keep_other_schedulers_out_of_the_pool(own_cluster):
    cluster = own_cluster
    apply(cluster, chart.render("admission.validate=true", "admission.mutate=true", version=f"v1.{MINOR}.0"))
    await cluster.api.patch("/api/v1/namespaces/team", {"metadata": {"labels": {"dra-extender/schedule": "true"}}})

    async def attempt(client=cluster, owners=(), **options):
        pod = objects.pod("p", **{"scheduler": "default-scheduler", **options})
        pod["metadata"]["ownerReferences"] = owners
        try:
            return (await client.api.call("POST", path_of(pod, named=False), pod, {"dryRun": "All"}))["spec"]
        except ApiError as error:
            assert "must be placed by schedulerName dra-extender" in str(error)
            return None

    async def in_force():
        return not await attempt(claims=["c"]) and (await attempt(namespace="team"))["schedulerName"] == HOME

    await until(in_force, "the policies to take effect")
    assert POOL in (await attempt(namespace="team", claims=["c"]))["tolerations"]
    assert (await attempt())["schedulerName"] == "default-scheduler"
    assert await attempt(scheduler=HOME, claims=["c"], tolerations=[POOL])
    assert await attempt(tolerations=[{"operator": "Exists"}])
    daemon = [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1"}]
    refused = [
        {"tolerations": [POOL]},
        {"tolerations": [{"operator": "Exists"}], "claims": ["c"]},
        {"tolerations": [POOL], "owners": daemon},
        {"scheduler": HOME, "claims": ["c"], "nodeName": "n1"},
    ]
    assert [await attempt(**options) for options in refused] == [None] * len(refused)
    controller = cluster.sandbox.certified("system:serviceaccount:kube-system:daemon-set-controller")
    async with calls.connect(str(cluster.sandbox.write_kubeconfig(controller))) as api:
        assert await attempt(Client(api), daemon, tolerations=[POOL], nodeSelector=LABEL)


async def test_the_admission_policy_can_warn_before_it_denies(own_cluster):
    apply(own_cluster, chart.render("admission.validate=true", "admission.validationActions={Warn,Audit}"))
    names = (f"p{n}" for n in count())

    async def warned():
        pod = objects.pod(next(names), claims=["c"], scheduler="default-scheduler")
        return "must be placed by schedulerName dra-extender" in apply(own_cluster, [pod], strict=False)

    assert await until(warned, "the policy to take effect")
