"""The pods of a plan on Kubernetes: a replica's head and followers, and the router."""

from dataclasses import dataclass, replace

from hwplugin import envs
from hwplugin.errors import BadInputError
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.launch import network
from hwplugin.launch.export.options import CLEAN_UP_SECONDS, ExportOptions
from hwplugin.launch.fleet.router import TUNING, usual_policy
from hwplugin.launch.plan import AnyPlan, Plan, RolePlan, SplitPlan, digest, make_plan
from hwplugin.topology.serving.arguments import option_value

Manifest = dict[str, object]

PLAN_FOLDER = "/plan"
PLAN_FILE = "plan.json"
MODELS_FOLDER = "/models"
ROUTER_METRICS_PORT = 29000
PROBE_SECONDS = 5
START_SECONDS = 7200
# A pod is signalled while the router and the Services are still learning that it goes.
LEAVING_SECONDS = 5
INSTANCE_LABEL = "app.kubernetes.io/instance"
COMPONENT_LABEL = "app.kubernetes.io/component"
PLAIN_COMPONENT = "server"
DIGEST_LETTERS = 10


@dataclass(frozen=True)
class Site:
    """What belongs to the user's cluster."""

    image: str
    decode_image: str | None = None
    device_resource: str | None = None
    rdma_resource: str | None = None
    model_claim: str | None = None

    def __post_init__(self) -> None:
        for text in vars(self).values():
            if text is not None and not (text.isprintable() and text.split() == [text]):
                raise BadInputError(f"{text!r} names nothing in Kubernetes.", "Give one word.")


def component(part: Plan) -> str:
    return part.role.value if isinstance(part, RolePlan) else PLAIN_COMPONENT


def labels(options: ExportOptions, component: str) -> dict[str, str]:
    return {INSTANCE_LABEL: options.name, COMPONENT_LABEL: component}


def one_replica(part: Plan, port: int) -> Plan:
    """A pod sees only its own devices, and numbers them from 0."""
    if (option_value(part.serve_arguments, "--host") or "") not in network.EVERY_INTERFACE:
        raise BadInputError("A pod's address is not known ahead.", "Make the plan without --host.")
    if part.has_tls():
        raise BadInputError(
            "The router speaks no TLS, and the replicas have --ssl-certfile.",
            "Leave that out of the plan, and end TLS in an Ingress or a Gateway.",
        )
    placement = part.placement()
    devices = tuple(range(placement.share_size))
    placement = replace(placement, nodes=part.nodes_per_replica, device_order=devices, replicas=1)
    return make_plan(part.model, part.device, part.backend, placement, part.serve_arguments, port)


def config_map_name(part: Plan, port: int, options: ExportOptions) -> str:
    """A changed plan gets another, so that it replaces the pods and never reaches the old ones."""
    return f"{options.name}-{component(part)}-{digest(one_replica(part, port))[:DIGEST_LETTERS]}"


def replica_pod(
    part: Plan, port: int, options: ExportOptions, site: Site, is_head: bool
) -> Manifest:
    vendor = RECORDS[part.backend].vendor
    is_decode = component(part) == "decode"
    command = ["hwplugin", "launch", f"{PLAN_FOLDER}/{PLAN_FILE}", *options.launch_flags()]
    if part.nodes_per_replica > 1:
        # A leader's own name may still mean the pod that it replaces.
        head = "$(POD_IP)" if is_head else "$(LWS_LEADER_ADDRESS)"
        command += ["--node-rank", "$(LWS_WORKER_INDEX)", "--head", head]
    settings = [_from_field("POD_IP", "status.podIP"), _key(options)]
    if isinstance(part, RolePlan):
        settings += [
            _from_field(envs.VLLM_NIXL_SIDE_CHANNEL_HOST.name, "status.podIP"),
            {"name": envs.VLLM_NIXL_SIDE_CHANNEL_PORT.name, "value": str(part.transfer_port)},
        ]
    limits = {}
    if vendor.pod_resource:
        limits[site.device_resource or vendor.pod_resource] = part.placement().share_size
    volumes: dict[str, Manifest] = {
        PLAN_FOLDER: {"configMap": {"name": config_map_name(part, port, options)}},
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},
        **{path: {"hostPath": {"path": path, "type": "File"}} for path in vendor.host_files},
    }
    if site.model_claim:
        volumes[MODELS_FOLDER] = {"persistentVolumeClaim": {"claimName": site.model_claim}}
    container: Manifest = {
        "name": "vllm",
        "image": site.decode_image if is_decode and site.decode_image else site.image,
        "command": command,
        "env": settings,
        "envFrom": [{"secretRef": {"name": options.name, "optional": True}}],
        "volumeMounts": [{"name": _volume_name(path), "mountPath": path} for path in volumes],
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(LEAVING_SECONDS)]}}},
    }
    if site.rdma_resource:
        limits[site.rdma_resource] = 1
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    if limits:
        container["resources"] = {"limits": limits}
    if is_head:
        container |= _serving(port, {"httpGet": {"path": "/health", "port": "http"}})
    own_labels = labels(options, component(part) if is_head else f"{component(part)}-follower")
    named = [{"name": _volume_name(path), **source} for path, source in volumes.items()]
    return _pod(own_labels, container, options, volumes=named, automountServiceAccountToken=False)


def router_pod(plan: AnyPlan, port: int, options: ExportOptions, site: Site) -> Manifest:
    """It finds the heads by their labels."""
    replica_port = plan.parts()[0].port
    flags = ["--host", network.ANY_IPV4, "--port", str(port)]
    flags += ["--prometheus-host", network.ANY_IPV4, "--prometheus-port", str(ROUTER_METRICS_PORT)]
    flags += [
        "--policy",
        usual_policy(isinstance(plan, SplitPlan)).value,
        *TUNING,
        "--service-discovery",
    ]
    flags += ["--service-discovery-namespace", "$(POD_NAMESPACE)"]
    flags += ["--service-discovery-port", str(replica_port)]
    if isinstance(plan, SplitPlan):
        flags.append("--vllm-pd-disaggregation")
    for part in plan.parts():
        flags.append(f"--{part.role}-selector" if isinstance(part, RolePlan) else "--selector")
        flags += [f"{key}={text}" for key, text in labels(options, component(part)).items()]
    # Its HTTP routes all want the key, which a probe does not have.
    serving = _serving(port, {"tcpSocket": {"port": "http"}})
    metrics = {"name": "metrics", "containerPort": ROUTER_METRICS_PORT}
    if port == ROUTER_METRICS_PORT:
        raise BadInputError(f"The router's metrics have port {port}.", "Give it another.")
    container: Manifest = {
        "name": "router",
        "image": site.image,
        "command": ["hwplugin", "router", *options.exposing_flags(), "--", *flags],
        "env": [_from_field("POD_NAMESPACE", "metadata.namespace"), _key(options)],
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(LEAVING_SECONDS)]}}},
        **serving,
        "ports": [_http_port(port), metrics],
    }
    account = f"{options.name}-router"
    return _pod(labels(options, "router"), container, options, serviceAccountName=account)


def _pod(
    labels: dict[str, str], container: Manifest, options: ExportOptions, **more: object
) -> Manifest:
    return {
        "metadata": {"labels": labels},
        "spec": {
            # A Service named vllm would set VLLM_PORT to a URL, which vLLM refuses.
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": (
                LEAVING_SECONDS + options.stop_seconds + CLEAN_UP_SECONDS
            ),
            "containers": [container],
            **more,
        },
    }


def _serving(port: int, check: Manifest) -> Manifest:
    """No liveness probe: /health passes on a frozen engine, which the launcher restarts."""
    probe = check | {"periodSeconds": PROBE_SECONDS, "timeoutSeconds": PROBE_SECONDS}
    return {
        "ports": [_http_port(port)],
        "startupProbe": probe | {"failureThreshold": START_SECONDS // PROBE_SECONDS},
        "readinessProbe": probe,
    }


def _http_port(port: int) -> Manifest:
    return {"name": "http", "containerPort": port}


def _key(options: ExportOptions) -> Manifest:
    """Without it no pod starts, unless the user has chosen to do without."""
    name = envs.VLLM_API_KEY.name
    source = {"name": options.name, "key": name, "optional": options.is_exposed_without_key}
    return {"name": name, "valueFrom": {"secretKeyRef": source}}


def _from_field(name: str, path: str) -> Manifest:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _volume_name(path: str) -> str:
    return path.strip("/").replace("/", "-").replace(".", "-")
