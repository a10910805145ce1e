"""A plan as Kubernetes manifests. The user's flags stand only in the plan, inside a ConfigMap."""

from collections.abc import Iterator
from dataclasses import replace

import yaml

from hwplugin.errors import BadInputError
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.launch.export import pods
from hwplugin.launch.export.options import ExportOptions
from hwplugin.launch.export.pods import Manifest, Site
from hwplugin.launch.plan import DEFAULT_PORT, AnyPlan, Plan

MOST_CONFIG_MAP_BYTES = 1 << 20
RBAC = "rbac.authorization.k8s.io"
HEADER = """\
# The pods read VLLM_API_KEY, and variables such as HF_TOKEN, from a Secret:
#   kubectl create secret generic {name} --from-literal=VLLM_API_KEY=...
# Clients use the Service {name}, on port {port}.
"""


class _Dumper(yaml.SafeDumper):
    """Writes for people: no aliases, and the plan as a block of lines."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        if tag.endswith(":str") and "\n" in value:
            style = "|"
        elif tag.endswith(":str") and not _is_plainly_text(value):
            style = '"'
        return super().represent_scalar(tag, value, style)


def _is_plainly_text(value: str) -> bool:
    """Kubernetes reads y, n and 1e3 as no text, and PyYAML would leave them bare."""
    return len(value) > 1 and not (value[0].isdigit() or value[0] in "+." or value[1].isdigit())


def manifests(plan: AnyPlan, options: ExportOptions, site: Site) -> str:
    parts = plan.parts()
    resources = {RECORDS[part.backend].vendor.pod_resource for part in parts} - {None}
    if site.device_resource and len(resources) != 1:
        raise BadInputError(
            f"--device-resource names one kind of device, and the plan has {len(resources)}.",
            "Leave it out, and edit the resources in the manifests if need be.",
        )
    if site.decode_image and len(parts) == 1:
        raise BadInputError("The plan has no decode role.", "Leave --decode-image out.")
    options = replace(options, router_port=options.router_port or DEFAULT_PORT)
    # The router asks every pod on the same port.
    port = parts[0].port
    documents = [one for part in parts for one in _replicas(part, port, options, site)]
    documents += _router(plan, options, site)
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=MOST_CONFIG_MAP_BYTES)
    return HEADER.format(name=options.name, port=options.router_port) + text


def _replicas(part: Plan, port: int, options: ExportOptions, site: Site) -> Iterator[Manifest]:
    name = f"{options.name}-{pods.component(part)}"
    labels = pods.labels(options, pods.component(part))
    plan = pods.one_replica(part, port)
    if len(plan.text()) > MOST_CONFIG_MAP_BYTES:
        raise BadInputError("A ConfigMap holds at most 1 MiB.", "Move long flags into files.")
    map_name = pods.config_map_name(part, port, options)
    yield _object("v1", "ConfigMap", map_name, labels, data={pods.PLAN_FILE: plan.text()})
    head = pods.replica_pod(part, port, options, site, is_head=True)
    if part.nodes_per_replica == 1:
        # A cluster seldom has spare devices for a pod more.
        in_turn = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
        pace = {"strategy": in_turn, "progressDeadlineSeconds": pods.START_SECONDS}
        yield _deployment(name, labels, part.replicas, head, **pace)
    else:
        group = {
            "size": part.nodes_per_replica,
            "restartPolicy": "RecreateGroupOnPodRestart",
            "leaderTemplate": head,
            "workerTemplate": pods.replica_pod(part, port, options, site, is_head=False),
        }
        # A head is ready only once its followers are there.
        spec = {"replicas": part.replicas, "startupPolicy": "LeaderCreated"}
        version, kind = "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet"
        yield _object(version, kind, name, labels, spec=spec | {"leaderWorkerTemplate": group})
    # A LeaderWorkerSet makes a Service of its own name.
    yield _service(f"{name}-api", labels, port)


def _router(plan: AnyPlan, options: ExportOptions, site: Site) -> Iterator[Manifest]:
    assert options.router_port
    name, labels = f"{options.name}-router", pods.labels(options, "router")
    watching = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch"]}
    yield _object("v1", "ServiceAccount", name, labels)
    yield _object(f"{RBAC}/v1", "Role", name, labels, rules=[watching])
    yield _object(
        *(f"{RBAC}/v1", "RoleBinding", name, labels),
        roleRef={"apiGroup": RBAC, "kind": "Role", "name": name},
        subjects=[{"kind": "ServiceAccount", "name": name}],
    )
    yield _deployment(name, labels, 1, pods.router_pod(plan, options.router_port, options, site))
    yield _service(options.name, labels, options.router_port)


def _deployment(
    name: str, labels: dict[str, str], replicas: int, pod: Manifest, **more: object
) -> Manifest:
    spec = {"replicas": replicas, **more, "selector": {"matchLabels": labels}, "template": pod}
    return _object("apps/v1", "Deployment", name, labels, spec=spec)


def _service(name: str, labels: dict[str, str], port: int) -> Manifest:
    spec = {"selector": labels, "ports": [{"name": "http", "port": port, "targetPort": "http"}]}
    return _object("v1", "Service", name, labels, spec=spec)


def _object(version: str, kind: str, name: str, labels: dict[str, str], **rest: object) -> Manifest:
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **rest}
