"""A cluster with TLS and tokens."""

import grpc


class Keys:
    """Makes the credentials. The cluster's commands then run as the user ada."""

    def __init__(self, cluster, *flags, name="keys"):
        self.cluster = cluster
        self.folder = cluster.folder / name
        holders = ["--worker=w*", "--worker=solo", "--user=ada", "--viewer=vic", "--admin=root"]
        self.issue(*holders, *flags)
        self.admin = self.flag("admins/root")
        self.server = self.flag("server")
        self.pool = self.flag("workers/wany")
        cluster.env.setdefault("REGATTA_CREDENTIALS", str(self.folder / "users/ada"))

    def issue(self, *flags):
        self.cluster.cli("credentials", self.folder, *flags)

    def flag(self, holder):
        return f"--credentials={self.folder / holder}"

    def token(self, holder):
        return (self.folder / holder / "token").read_text().strip()

    def channel(self, holder, address=None):
        """With no token, if there is no holder."""
        credentials = grpc.ssl_channel_credentials((self.folder / "server/ca.crt").read_bytes())
        if holder:
            token = grpc.access_token_call_credentials(self.token(holder))
            credentials = grpc.composite_channel_credentials(credentials, token)
        options = [("grpc.enable_http_proxy", 0)]
        return grpc.secure_channel(address or self.cluster.address, credentials, options)
