"""How a site of an encrypted run knows the others, and agrees fresh secrets with them."""

import base64
import hashlib
from collections.abc import Mapping

from secure_dbfed.aggregation.base import Payload
from secure_dbfed.aggregation.keyring import Agreement, Keyring
from secure_dbfed.aggregation.parameters import require_site_count
from secure_dbfed.deploy.messages import Acceptance, Offer
from secure_dbfed.deploy.site_settings import SiteSettings
from secure_dbfed.errors import listing
from secure_dbfed.federation.messages import RefusedError
from secure_dbfed.store.attendance import Keys


class Handshake:
    """Each site signs a fresh X25519 key, with the offer and the rest of its answer to it."""

    keys: Keys = "roster"

    def __init__(self, site_settings: SiteSettings, offer: Offer) -> None:
        require_site_count(len(offer.sites))
        if site_settings.roster is None:
            raise RefusedError(
                "The run is encrypted, and the site has no key. Join with --identity and --roster."
            )
        self._offer, self._site = offer, site_settings.site
        self._identity, self._roster = site_settings.read_identity(), site_settings.roster
        if strangers := self._roster.lacks(offer.sites):
            raise RefusedError(f"The site's roster does not know {listing(strangers)}.")
        self._agreement = Agreement()

    def signed(self, acceptance: Acceptance) -> Acceptance:
        fresh = base64.b64encode(self._agreement.public_key).decode()
        own = acceptance.model_copy(
            update={"key_fingerprint": self._roster.fingerprint, "fresh_key": fresh}
        )
        signature = self._identity.sign(self._statement(self._site, own))
        return own.model_copy(update={"signature": signature})

    def meet(self, acceptances: Mapping[str, Acceptance]) -> None:
        """The caller has checked that this site's own acceptance is among them."""
        own = self._roster.fingerprint
        if others := [name for name, one in acceptances.items() if one.key_fingerprint != own]:
            raise RefusedError(
                f"The site's roster ({own}) is not that of {listing(others)}. All sites must join "
                "with the same --roster, and compare its fingerprint."
            )
        if forged := [
            name
            for name, one in acceptances.items()
            if not self._roster.has_signed(name, self._statement(name, one), one.signature or "")
        ]:
            raise RefusedError(
                f"The answers of {listing(forged)} do not bear their signatures. They were "
                "altered, or made for another offer, or someone poses as those sites."
            )
        # It covers this site's fresh key, so nothing of an earlier attempt can pass for this one's.
        attempt = b"".join(self._statement(name, one) for name, one in acceptances.items())
        place = self._offer.sites.index
        fresh = {place(n): base64.b64decode(one.fresh_key or "") for n, one in acceptances.items()}
        self._agreement.meet(place(self._site), fresh, hashlib.sha256(attempt).digest())

    def deal(self, content: bytes) -> Payload:
        return self._agreement.deal(content)

    def accept(self, dealt: Payload) -> tuple[Keyring, bytes]:
        return self._agreement.accept(dealt)

    def _statement(self, site: str, acceptance: Acceptance) -> bytes:
        said = acceptance.model_dump_json(exclude={"signature"})
        parts = "secure-dbfed acceptance", self._offer.model_dump_json(), site, said
        return hashlib.sha256(ascii(parts).encode()).digest()
