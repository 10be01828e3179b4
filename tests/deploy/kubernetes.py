"""A real control plane on loopback, and a stand-in for the kubelet that it lacks."""

import json
import math
import re
import secrets
import ssl
import urllib.error
import urllib.request
from contextlib import ExitStack

from tests.deploy.sandbox import DEPLOY, Image, get, run, share, tool, trusting
from tools.processes import Process, free_port, until

CHART = DEPLOY / "helm/regatta"
CONTROLLERS = "statefulset,deployment,replicaset,serviceaccount,disruption"


def helm(folder, *arguments, values=None, code=0):
    """It knows of no cluster but one that a ControlPlane has made in `folder`."""
    env = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
    command = [tool("helm"), *arguments, "--values=-"]
    return run(*command, input=json.dumps(values or {}), env=env, code=code)


class ControlPlane(ExitStack):
    """etcd, the API server, the controllers that make pods, and the scheduler."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.token = secrets.token_hex()
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"

    def spawn(self, name, *arguments):
        process = Process([tool(name), *arguments], self.folder / f"{name}.log", {})
        self.callback(process.kill)

    def start(self):
        folder = self.folder
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.spawn(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
        )
        (folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.spawn(
            "kube-apiserver",
            f"--etcd-servers={clients}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder}/tokens.csv",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/24",
            # No kubelet will ever say that a node is ready.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        self.context = trusting(certificate)
        cluster = {"server": self.url, "certificate-authority": str(certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        until(lambda: get(f"{self.url}/readyz", self.context, self.token)[0] == 200, "the API")
        flags = (f"--kubeconfig={folder}/kubeconfig", "--leader-elect=false", "--secure-port=0")
        self.spawn(
            "kube-controller-manager",
            *flags,
            f"--controllers={CONTROLLERS}",
            f"--flex-volume-plugin-dir={folder}/plugins",
        )
        self.spawn("kube-scheduler", *flags)

    def call(self, path, body=None):
        """Warnings are errors too, as that is all that Pod Security gives a pod's template."""
        request = urllib.request.Request(
            self.url + path + ("&" if "?" in path else "?") + "fieldValidation=Strict",
            json.dumps(body).encode() if body else None,
            {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"},
        )
        direct = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self.context)
        )
        try:
            with direct.open(request, timeout=30) as reply:
                if warnings := reply.headers.get_all("Warning"):
                    raise ValueError(warnings)
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise ValueError(error.read().decode()) from None

    def try_out(self, manifest):
        version, kind = manifest["apiVersion"], manifest["kind"].lower()
        group = "/api/v1" if version == "v1" else f"/apis/{version}"
        plural = re.sub("y$", "ie", kind) + "s"
        namespace = manifest["metadata"]["namespace"]
        return self.call(f"{group}/namespaces/{namespace}/{plural}?dryRun=All", manifest)

    def namespace(self, name):
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        self.call("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})

    def objects(self, namespace, plural, group="/api/v1"):
        items = self.call(f"{group}/namespaces/{namespace}/{plural}")["items"]
        return {item["metadata"]["name"]: item for item in items}

    def pods(self, namespace, count):
        until(lambda: len(self.objects(namespace, "pods")) == count, f"{count} pods")
        return self.objects(namespace, "pods")


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()


class Kubelet:
    """Does with a pod what a node would, as far as the programs can tell."""

    def __init__(self, sandbox, services, secret_folders):
        self.sandbox = sandbox
        self.services = services
        self.secret_folders = secret_folders
        self.claims = {}
        self.ports = {}
        self.addresses = {}

    def volume(self, volume, group):
        if "secret" in volume:
            folder = self.sandbox.folder()
            share(self.secret_folders[volume["secret"]["secretName"]], folder, group)
            for file in folder.iterdir():
                file.chmod(volume["secret"]["defaultMode"])
            return folder
        folder = self.sandbox.folder((0, group), 0o2775)
        if "emptyDir" in volume:
            return folder
        return self.claims.setdefault(volume["persistentVolumeClaim"]["claimName"], folder)

    def start(self, pod):
        name, spec = pod["metadata"]["name"], pod["spec"]
        [container] = spec["containers"]
        context = spec["securityContext"]
        user = (context["runAsUser"], context["runAsGroup"])
        image = Image.named(container["image"])
        names = [n for n, it in self.services.items() if selects(it["spec"]["selector"], pod)]
        self.addresses[name] = self.sandbox.address(*names)

        cpus = container["resources"]["requests"]["cpu"]
        facts = {
            "metadata.name": name,
            "status.podIP": self.addresses[name],
            "requests.cpu": str(math.ceil(float(cpus.replace("m", "e-3")))),
        }
        env = {}
        for variable in container.get("env", []):
            [source] = variable.get("valueFrom", {"": None}).values()
            fact = source and facts[source.get("fieldPath") or source["resource"]]
            env[variable["name"]] = fact or variable["value"]

        def expand(text):
            return re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], text)

        words = [expand(word) for word in container["command"] + container["args"]]
        self.ports[name] = {port["name"]: port["containerPort"] for port in container["ports"]}
        if container["name"] == "worker":
            # Unlike pods, they share their ports.
            port = self.ports[name]["http"]
            self.ports[name]["http"] = port + len(self.ports)
            words = [word.replace(f":{port}", f":{self.ports[name]['http']}") for word in words]

        volumes = {it["name"]: self.volume(it, context["fsGroup"]) for it in spec["volumes"]}
        mounts = {path: (self.sandbox.folder(), False) for path, _ in image.folders}
        for mount in container["volumeMounts"]:
            source = volumes[mount["name"]] / expand(mount.get("subPathExpr", ""))
            mounts[mount["mountPath"]] = (source, not mount.get("readOnly"))
        return self.sandbox.start(name, words, image.env | env, user, mounts)

    def probe(self, pod, kind):
        """Like a kubelet, it shows no credentials and checks no certificate."""
        name = pod["metadata"]["name"]
        request = pod["spec"]["containers"][0][kind]["httpGet"]
        host = f"{self.addresses[name]}:{self.ports[name][request['port']]}"
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return get(f"{request['scheme'].lower()}://{host}{request['path']}", context)[0] == 200
