"""Certificates from FLARE's provisioner."""

import io
import secrets
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from nvflare.lighter.constants import CtxKey
from nvflare.lighter.entity import Project
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provisioner import Provisioner

from secure_dbfed.deploy import kit
from secure_dbfed.deploy.kit import ADMIN, COORDINATOR
from secure_dbfed.errors import SecureDbfedError

ORGANISATION = "federation"


def issue(scratch: Path, host: str, sites: Sequence[str], days: int) -> dict[str, dict[str, bytes]]:
    """Each party's files by name. The authority's key stays behind in `scratch`."""
    project = Project(f"secure-dbfed-{secrets.token_hex(6)}", "")
    project.set_server(COORDINATOR, ORGANISATION, {"default_host": host})
    project.add_admin(ADMIN, ORGANISATION, {"role": "project_admin"})
    for site in sites:
        project.add_client(site, ORGANISATION, {})
    builders = [WorkspaceBuilder(), CertBuilder(root_valid_days=days)]
    with redirect_stdout(io.StringIO()) as said:
        context = Provisioner(str(scratch), builders).provision(project)
    if context.get(CtxKey.BUILD_ERROR):  # it reports a failure, and does not raise
        raise SecureDbfedError(f"FLARE could not make the certificates: {said.getvalue().strip()}")

    def read(party: str, file: str) -> bytes:
        return Path(context[CtxKey.CURRENT_PROD_DIR], party, "startup", file).read_bytes()

    def files(party: str, stem: str) -> dict[str, bytes]:
        return {
            kit.AUTHORITY: read(party, "rootCA.pem"),
            kit.CERTIFICATE: read(party, f"{stem}.crt"),
            kit.PRIVATE_KEY: read(party, f"{stem}.key"),
        }

    admin = {
        kit.ADMIN_CERTIFICATE: read(ADMIN, "client.crt"),
        kit.ADMIN_KEY: read(ADMIN, "client.key"),
    }
    issued = {site: files(site, "client") for site in sites}
    return issued | {COORDINATOR: files(COORDINATOR, "server") | admin}
