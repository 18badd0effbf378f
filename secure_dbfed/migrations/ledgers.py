"""Earlier ledgers, whose checksum covered chosen fields. It is verified before it is replaced."""

import hashlib

from secure_dbfed.storage import Content, Upgrades, with_checksum

_ROW = "one record, added or removed"


def _site_ledger_3(book: Content) -> Content:
    plan, charges = book["plan"], book["charges"]
    releases = plan["releases"]
    facts = (
        book["client"],
        (float(plan["epsilon"]), float(plan["delta"]), plan["rows"], float(plan["clip_norm"])),
        plan["steps_per_round"],
        [
            (r["what"], float(r["noise_multiplier"]), float(r["sample_rate"]), r["count"])
            for r in releases
        ],
        [
            (c["what"], c["round"], c["count"], tuple(c["answer"]) if c.get("answer") else None)
            for c in charges
        ],
    )
    # Version 2 brought shared noise and absent sites.
    shared = [r["colluding_sites"] for r in releases if r.get("colluding_sites")]
    absent = [(c["what"], c["round"], tuple(c["absent"])) for c in charges if c.get("absent")]
    return _verified(book, ascii(facts) + (ascii((shared, absent)) if shared or absent else ""))


def _lifetime_ledger_3(book: Content) -> Content:
    facts = float(book["order"]), [(e["key"], e["run"], float(e["cost"])) for e in book["entries"]]
    unit = book.get("unit", _ROW)  # version 1 has no unit, and counts rows
    return _verified(book, ascii(facts) + ("" if unit == _ROW else unit))


def _verified(book: Content, facts: str) -> Content:
    if book["checksum"] != hashlib.sha256(facts.encode()).hexdigest():
        raise ValueError("its checksum does not match")
    return with_checksum(book | {"format_version": 3})


SITE_LEDGER: Upgrades = {2: _site_ledger_3}
LIFETIME_LEDGER: Upgrades = {2: _lifetime_ledger_3}
