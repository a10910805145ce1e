"""A real kube-apiserver on one of the tests' hosts, and a kubelet's work done by hand."""

import base64
import json
import os
import re
import secrets
import shutil

import pytest
import yaml

from hwplugin.launch.export.pods import PLAN_FOLDER
from tests.e2e import deployments
from tests.e2e.hosts import wait_until

PROGRAMS = ("etcd", "kube-apiserver", "kubectl", "openssl")
SERVER = "https://127.0.0.1:6443"
ETCD = "http://127.0.0.1:2379"


class Cluster:
    def __init__(self, host, folder):
        definition = os.environ.get("LWS_CRD")
        if not (all(map(shutil.which, PROGRAMS)) and definition):
            pytest.skip(f"needs {', '.join(PROGRAMS)} and LWS_CRD: see docs/testing.md")
        self.host, self.folder = host, folder
        token, key = secrets.token_hex(), folder / "key.pem"
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        host.run("openssl", "genrsa", "-out", key, 2048)
        etcd = ("etcd", "--data-dir", folder / "etcd", "--unsafe-no-fsync")
        deployments.Program(host, folder / "etcd.log", *etcd)
        flags = {
            "etcd-servers": ETCD,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "cert-dir": folder / "certificates",
            "token-auth-file": folder / "tokens",
            "authorization-mode": "RBAC",
            "service-cluster-ip-range": "10.96.0.0/24",
            "disable-admission-plugins": "ServiceAccount",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-account-issuer": SERVER,
        }
        words = [f"--{name}={value}" for name, value in flags.items()]
        server = deployments.Program(host, folder / "api.log", "kube-apiserver", *words)
        self.config = self.config_for("admin", token)
        is_up = wait_until(lambda: self.accepts("get", "namespace", "default"), 180)
        assert is_up, server.log.read_text()
        self.kubectl("apply", "--server-side", "-f", definition)
        assert wait_until(lambda: self.accepts("get", "leaderworkersets"), 120)

    def config_for(self, name, token):
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": "c", "cluster": {"server": SERVER, "insecure-skip-tls-verify": True}}
            ],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "c",
        }
        (self.folder / name).write_text(json.dumps(config))
        return self.folder / name

    def kubectl(self, *words, text=None):
        own = ("--kubeconfig", self.config, "--cache-dir", self.folder / "cache")
        return self.host.run("kubectl", *own, *words, input=text)

    def accepts(self, *words, text=None):
        try:
            self.kubectl(*words, text=text)
        except OSError:
            return False
        return True

    def tried(self, text):
        """The objects as the server would store them. It also judges each template as a Pod."""
        dry_run = ("create", "--dry-run=server", "--validate=strict", "-o", "json", "-f", "-")
        printed, stored = self.kubectl(*dry_run, text=text).strip(), []
        while printed:
            one, end = json.JSONDecoder().raw_decode(printed)
            stored.append(one)
            printed = printed[end:].strip()
        self.kubectl(*dry_run, text="".join(map(json.dumps, pods_of(text).values())))
        return stored

    def run(self, pod, host, **injected):
        """Runs the pod's command with its environment. A folder stands in for its mounted plan."""
        name, spec = pod["metadata"]["name"], pod["spec"]
        [container] = spec["containers"]
        self.kubectl("create", "-f", "-", text=json.dumps(pod))
        fields = {"status.podIP": host.address, "metadata.namespace": "default"}
        settings = injected | {one["name"]: self._value(one, fields) for one in container["env"]}
        folder = self.folder / name
        folder.mkdir()
        for volume in spec.get("volumes", ()):
            if "configMap" in volume:
                for file, text in self._get("configmap", volume["configMap"]["name"]).items():
                    (folder / file).write_text(text)
        if account := spec.get("serviceAccountName"):
            token = self.kubectl("create", "token", account).strip()
            settings["KUBECONFIG"] = str(self.config_for(account, token))
        command = [
            re.sub(r"\$\((\w+)\)", lambda found: settings[found[1]], word).replace(
                f"{PLAN_FOLDER}/", f"{folder}/"
            )
            for word in container["command"]
        ]
        return deployments.Program(host, folder / "log", *command, **settings)

    def mark_ready(self, pod, host):
        ready = [{"type": "Ready", "status": "True"}]
        status = {"status": {"phase": "Running", "podIP": host.address, "conditions": ready}}
        name = pod["metadata"]["name"]
        self.kubectl("patch", "pod", name, "--subresource=status", "-p", json.dumps(status))

    def _get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-o", "json"))["data"]

    def _value(self, variable, fields):
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            encoded = self._get("secret", secret["name"])[secret["key"]]
            return base64.b64decode(encoded).decode()
        return fields[source["fieldRef"]["fieldPath"]] if source else variable["value"]


def pods_of(text):
    """Each template as a Pod, by its component."""
    templates = []
    for one in yaml.safe_load_all(text):
        spec = one.get("spec", {})
        group = spec.get("leaderWorkerTemplate", {})
        templates += [
            spec.get("template"),
            group.get("leaderTemplate"),
            group.get("workerTemplate"),
        ]
    pods = {}
    for template in filter(None, templates):
        name = template["metadata"]["labels"]["app.kubernetes.io/component"]
        metadata = template["metadata"] | {"name": name}
        pods[name] = {"apiVersion": "v1", "kind": "Pod", **template, "metadata": metadata}
    return pods
