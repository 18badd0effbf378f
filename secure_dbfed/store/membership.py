"""federation.json: what marks a run folder as one site's, in a federation across machines."""

from secure_dbfed.storage import Document, read_document
from secure_dbfed.store.folder import DAMAGED, RunFolder


class Membership(Document):
    format_version: int = 1
    run: str  # the coordinator's name for the run
    site: str
    rows: dict[str, int]  # each site's training rows, in the federation's order
    lifetime_entry: str | None = None  # under which the site's lifetime ledger holds this run


def membership_of(folder: RunFolder) -> Membership | None:
    if not folder.membership.exists():
        return None
    return read_document(folder.membership, Membership, DAMAGED)
