"""Exported manifests before a real API server, and their pods' commands on the tests' hosts."""

import json
import subprocess

import pytest

from hwplugin.launch.plan import make_split_plan, save_plan
from tests.e2e import deployments, layouts, parity, services, traffic
from tests.e2e.engine import Engine
from tests.e2e.hosts import wait_until
from tests.e2e.kubernetes import Cluster, pods_of
from tests.e2e.transfer import fetched_tokens
from tests.ut.launch.plans import HWPLUGIN, plan_for
from tests.ut.launch.test_export import AWKWARD

pytestmark = pytest.mark.host_only

ACROSS = {"nodes": 4, "order": range(8), "span": 2, "tp": 8, "pp": 2}
PLANS = (
    plan_for(order=range(8), tp=2),
    plan_for(order=range(8), tp=2, backend="ascend"),
    plan_for(**ACROSS, backend="ascend"),
    plan_for(backend="host"),
    make_split_plan(plan_for(**ACROSS), plan_for(backend="ascend", order=range(8), tp=4)),
)
FAULTS = (
    ("size: 2", "size: two"),
    ("restartPolicy: RecreateGroupOnPodRestart", "restartPolicy: Sometimes"),
    ("enableServiceLinks", "enableServiceLynx"),
    ("- name: dev-shm\n            mountPath", "- name: absent\n            mountPath"),
    ("nvidia.com/gpu: 8", "nvidia.com/gpu: 0.5"),
    ("- name: vllm", "- name: V_LLM"),
    ("targetPort: http", "targetPort: 70000"),
)


@pytest.fixture
def cluster(hosts, tmp_path):
    return Cluster(hosts[0], tmp_path)


def exported(plan, *flags):
    command = [HWPLUGIN, "export", plan, "--format", "kubernetes", "--image", "an/image:1", *flags]
    return subprocess.check_output(command, text=True)


def test_the_api_server_accepts_the_manifests_and_rejects_planted_faults(cluster, tmp_path):
    def text_of(plan, *flags):
        save_plan(plan, tmp_path / "plan.json")
        return exported(tmp_path / "plan.json", *flags)

    for plan in PLANS:
        assert cluster.tried(text_of(plan, "--rdma-resource", "rdma/ib", "--model-claim", "models"))
    text = text_of(plan_for(**ACROSS))
    assert cluster.tried(text)
    for right, wrong in FAULTS:
        assert right in text
        with pytest.raises(OSError, match=r"(?i)invalid|unknown field"):
            cluster.tried(text.replace(right, wrong))
    for word in ("y", "1e3"):
        plan = plan_for("--served-model-name", AWKWARD)
        stored = cluster.tried(text_of(plan, "--name", "n", "--model-claim", word))
        assert json.loads(stored[0]["data"]["plan.json"])["serve_arguments"][1] == AWKWARD
        volumes = stored[1]["spec"]["template"]["spec"]["volumes"]
        assert volumes[-1]["persistentVolumeClaim"]["claimName"] == word


def applied(cluster, plan):
    text = exported(plan, "--router-port", str(services.ROUTER_PORT))
    secret = f"--from-literal=VLLM_API_KEY={services.KEY}"
    cluster.kubectl("create", "secret", "generic", "hwplugin", secret)
    cluster.kubectl("apply", "-f", "-", text=text)
    return pods_of(text)


def pass_readiness(cluster, pod, host, program):
    assert program.says("ready at"), program.log.read_text()
    [container] = pod["spec"]["containers"]
    [port], probe = container["ports"], container["readinessProbe"]["httpGet"]
    with host.entered():
        kubelet = traffic.Client(port["containerPort"], host.address)
        assert kubelet.send("GET", probe["path"]).status == 200
    cluster.mark_ready(pod, host)


def assert_the_router_serves(hosts, router, model):
    client = traffic.Client(services.ROUTER_PORT, hosts[0].address, services.KEY)
    with hosts[0].entered():
        assert wait_until(lambda: client.complete().is_whole, 120), router.log.read_text()
        assert traffic.Client(client.port, client.host).complete().status == 401
        engine = Engine(services.KeyedServer(client.port, router.log))
        reference = parity.load_reference(model)
        parity.assert_parity(reference, engine.greedy([layouts.PROMPTS[-1]], 3))


def test_the_pods_of_a_leader_worker_set_serve(cluster, hosts, tiny_model, tmp_path):
    model = tiny_model("deepseek_v3")
    pods = applied(cluster, deployments.saved_host_plan(tmp_path, model, span=2, pp=2))
    router = cluster.run(pods["router"], hosts[0])
    head, _ = (
        cluster.run(pods[name], host, LWS_WORKER_INDEX=str(n), LWS_LEADER_ADDRESS=hosts[0].address)
        for n, (name, host) in enumerate(zip(("server", "server-follower"), hosts, strict=True))
    )
    pass_readiness(cluster, pods["server"], hosts[0], head)
    assert_the_router_serves(hosts, router, model)


def test_the_pods_of_prefill_and_decode_serve(cluster, hosts, tiny_model, tmp_path):
    model = tiny_model("qwen3_moe")
    pods = applied(cluster, services.saved_split_plan(tmp_path, model))
    router = cluster.run(pods["router"], hosts[0])
    placed = list(zip((pods["prefill"], pods["decode"]), hosts, strict=True))
    programs = [cluster.run(pod, host) for pod, host in placed]
    for (pod, host), program in zip(placed, programs, strict=True):
        pass_readiness(cluster, pod, host, program)
    assert_the_router_serves(hosts, router, model)
    with hosts[1].entered():
        assert fetched_tokens(Engine(services.KeyedServer(8000, programs[1].log))) > 0
