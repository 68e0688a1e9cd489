"""Kubernetes' own API server and etcd, with real authentication and role-based access."""

import json
import os
import secrets
import ssl
import urllib.error
import urllib.request
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.cluster.standalone import launch, wait_until
from tests.kubernetes.containers import GATEWAY

URL = f"https://{GATEWAY}:6443"
NAMESPACE = "training"
_ETCD = "http://127.0.0.1:2379"  # the tests have a network of their own, so every port is free


class ControlPlane:
    def __init__(self, stack, folder):
        programs = Path(os.environ["KUBERNETES_BIN"])
        self._token = secrets.token_hex(16)
        (folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        (folder / "accounts.key").write_bytes(_new_key())
        etcd = f"--data-dir=etcd --listen-client-urls={_ETCD} --advertise-client-urls={_ETCD}"
        launch(stack, [programs / "etcd", *etcd.split()], folder / "etcd.log")
        options = {
            "etcd-servers": _ETCD,
            "bind-address": GATEWAY,
            "advertise-address": GATEWAY,
            "cert-dir": "certificates",
            "token-auth-file": "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": URL,
            "service-account-key-file": "accounts.key",
            "service-account-signing-key-file": "accounts.key",
            "service-cluster-ip-range": "10.96.0.0/24",
            "disable-admission-plugins": "ServiceAccount",  # the kubelet's stand-in mounts tokens
            "feature-gates": "WatchList=false",  # it needs a newer etcd than conda-forge's
        }
        flags = (f"--{name}={value}" for name, value in options.items())
        server = launch(stack, [programs / "kube-apiserver", *flags], folder / "api-server.log")
        self.certificate = folder / "certificates/apiserver.crt"

        def is_ready():
            assert server.poll() is None, (folder / "api-server.log").read_text()[-3000:]
            try:
                tls = ssl.create_default_context(cafile=self.certificate)
                self._opener = urllib.request.build_opener(
                    urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
                )
                return self._send("GET", "/readyz") == b"ok"
            except OSError:
                return False

        wait_until(is_ready)
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})

    def request(self, method, path, body=None):
        """The server's answer, or None if the object is gone. A bare path is in our namespace."""
        if not path.startswith("/"):
            path = f"/api/v1/namespaces/{NAMESPACE}/{path}"
        try:
            return json.loads(self._send(method, path, body))
        except urllib.error.HTTPError as error:
            if error.code == 404:
                return None
            raise RuntimeError(f"{method} {path}: {error.read().decode()}") from None

    def add_account(self, name, resources):
        """A service account that may do anything with `resources`, and nothing else."""
        access = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{NAMESPACE}"
        named = {"metadata": {"name": name}}
        rule = {"apiGroups": ["", "networking.k8s.io"], "resources": resources, "verbs": ["*"]}
        binding = {
            "roleRef": {"kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name}],
        }
        self.request("POST", "serviceaccounts", named)
        self.request("POST", f"{access}/roles", named | {"rules": [rule]})
        self.request("POST", f"{access}/rolebindings", named | binding)

    def token_of(self, account):
        return self.request("POST", f"serviceaccounts/{account}/token", {})["status"]["token"]

    def _send(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(URL + path, data, headers, method=method)
        with self._opener.open(request, timeout=60) as response:
            return response.read()


def _new_key():
    return rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
