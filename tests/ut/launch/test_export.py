"""Kubernetes manifests and systemd units. The nightly run gives the manifests to an API server."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from hwplugin.errors import BadInputError
from hwplugin.launch.export.kubernetes import manifests
from hwplugin.launch.export.options import ExportOptions
from hwplugin.launch.export.pods import Site
from hwplugin.launch.plan import load_plan, make_split_plan, save_plan
from tests.ut.launch.plans import HWPLUGIN, plan_for

AWKWARD = "two  words 'a' \"b\" $(POD_IP) ${HOME} $$ %h \\n \\ ; é: #\n---\nExecStartPre=false\x01"
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")


def objects(plan, options=None, **site):
    text = manifests(plan, options or ExportOptions(), Site(**{"image": "an/image:1", **site}))
    return {
        (one["kind"], re.sub("-[0-9a-f]{10}$", "", one["metadata"]["name"])): one
        for one in yaml.safe_load_all(text)
    }


def export(folder, plan, *flags, name="plan.json"):
    save_plan(plan, folder / name)
    command = [HWPLUGIN, "export", name, *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_replica_on_several_nodes_is_a_leader_worker_set(tmp_path):
    plan = plan_for(nodes=4, order=(4, 5, 6, 7), span=2, tp=2, pp=2, backend="ascend")
    found = objects(plan, rdma_resource="rdma/ib", model_claim="weights")
    spec = found["LeaderWorkerSet", "hwplugin-server"]["spec"]
    group = spec["leaderWorkerTemplate"]
    assert (spec["replicas"], group["size"]) == (4, 2)
    head, follower = (group[name] for name in ("leaderTemplate", "workerTemplate"))
    for pod, is_head in ((head, True), (follower, False)):
        [container] = pod["spec"]["containers"]
        assert container["resources"]["limits"] == {"huawei.com/Ascend910": 2, "rdma/ib": 1}
        assert ("readinessProbe" in container) is is_head
        mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
        assert mounts == {"/plan", "/dev/shm", "/etc/hccn.conf", "/models"}
        selector = found["Service", "hwplugin-server-api"]["spec"]["selector"]
        assert (selector.items() <= pod["metadata"]["labels"].items()) is is_head
    (tmp_path / "p").write_text(found["ConfigMap", "hwplugin-server"]["data"]["plan.json"])
    own = load_plan(tmp_path / "p")
    assert (own.replicas, own.nodes, own.device_order, own.layout) == (1, 2, (0, 1), plan.layout)


def test_each_role_has_its_own_device_and_image():
    plan = make_split_plan(plan_for(order=range(4), tp=2), plan_for(backend="ascend", port=9000))
    found = objects(plan, decode_image="npu/image")
    seen = []
    for role in ("prefill", "decode"):
        spec = found["Deployment", f"hwplugin-{role}"]["spec"]
        [container] = spec["template"]["spec"]["containers"]
        seen.append((spec["replicas"], container["image"], container["resources"]["limits"]))
        assert container["ports"][0]["containerPort"] == 8000
    assert seen == [
        (2, "an/image:1", {"nvidia.com/gpu": 2}),
        (1, "npu/image", {"huawei.com/Ascend910": 1}),
    ]


@pytest.mark.parametrize("is_exposed", [False, True])
def test_no_pod_starts_without_the_key_unless_that_was_asked_for(is_exposed):
    found = objects(plan_for(), ExportOptions(is_exposed_without_key=is_exposed))
    for name in ("hwplugin-server", "hwplugin-router"):
        [container] = found["Deployment", name]["spec"]["template"]["spec"]["containers"]
        [key] = [one for one in container["env"] if one["name"] == "VLLM_API_KEY"]
        assert key["valueFrom"]["secretKeyRef"]["optional"] is is_exposed
    assert ("--expose-router-without-key" in container["command"]) is is_exposed


def test_a_changed_plan_never_reaches_the_old_pods():
    old, new = (objects(plan_for("--seed", seed)) for seed in (1, 2))
    names = [found["ConfigMap", "hwplugin-server"]["metadata"]["name"] for found in (old, new)]
    assert names[0] != names[1]
    assert names[1] in str(new["Deployment", "hwplugin-server"])


def test_users_text_stands_only_in_the_plan():
    plan = plan_for("--served-model-name", AWKWARD, model=AWKWARD)
    found = objects(plan)
    saved = json.loads(found.pop(("ConfigMap", "hwplugin-server"))["data"]["plan.json"])
    assert (saved["model"], saved["serve_arguments"][1]) == (AWKWARD, AWKWARD)
    assert "two  words" not in str(found)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--format kubernetes", "Name one with --image"),
        ("--format kubernetes --image=", "names nothing"),
        ("--format kubernetes --image a --name Chat", "cannot name a service"),
        ("--format kubernetes --image a --decode-image b", "no decode role"),
        ("--format systemd --image a", "has no pods"),
        ("--format systemd --router-port 8000", "The plan uses port 8000"),
        ("--format slurm --router-port 9000", "no roles, router or draining"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, flags, cause):
    result = export(tmp_path, plan_for(), *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_a_fixed_host_cannot_be_a_pods():
    with pytest.raises(BadInputError, match="without --host"):
        objects(plan_for("--host", "127.0.0.1"))


def verified(folder, text):
    (folder / "hwplugin.service").write_text(text)
    command = ["systemd-analyze", "verify", "--man=no", "./hwplugin.service"]
    options = {"cwd": folder, "capture_output": True, "text": True}
    result = subprocess.run(command, **options)
    dump = subprocess.run(["env", "SYSTEMD_LOG_LEVEL=debug", *command], **options).stdout
    own = [line for line in result.stderr.splitlines() if "hwplugin.service" in line]
    return result.returncode, own, dump


@needs_systemd
def test_systemd_accepts_a_unit_for_several_groups_and_rejects_a_planted_fault(tmp_path):
    plan = plan_for(nodes=4, span=2, tp=2)
    text = export(tmp_path, plan, "--format", "systemd", "--router-port", "9000").stdout
    assert verified(tmp_path, text)[:2] == (0, [])
    assert "--node-rank ${NODE_RANK} --head ${HEAD} --first-node ${FIRST_NODE}\n" in text
    assert verified(tmp_path, text.replace("KillMode=mixed", "KillMode=mild"))[1]


@needs_systemd
def test_systemd_reads_an_awkward_path_as_one_word(tmp_path):
    folder = tmp_path / "a %h $HOME \\"
    folder.mkdir()
    text = export(folder, plan_for(), "--format", "systemd", name=AWKWARD).stdout
    status, complaints, dump = verified(tmp_path, text)
    assert (status, complaints) == (0, [])
    assert f"WorkingDirectory: {folder}\n" in dump
    [line] = re.findall(r"Command Line: (.*)", dump)
    # systemd prints it as a shell would quote it, with C's escapes, and halves $$ when it starts.
    word = re.fullmatch(r'\S+ launch "(.*)" --restart --stop-timeout 30', line)[1]
    unescaped = re.sub(r"\\(n|001|.)", lambda m: {"n": "\n", "001": "\x01"}.get(m[1], m[1]), word)
    assert unescaped == str(folder / AWKWARD).replace("$", "$$")
