"""Earlier forms of audit.json."""

from secure_dbfed.storage import Content, Upgrades


def _audit_2(audit: Content) -> Content:
    """Version 1 audited one site, and marked neither its copies nor a canary without a DP step."""
    findings = [finding | {"client": audit.get("client")} for finding in audit["findings"]]
    for finding in findings:
        if finding["view"] == "colluding" and not audit.get("encrypted"):
            finding["same_as"] = "coordinator"
        if finding["attack"] == "canary" and audit.get("epsilon") is None:
            finding["verdict"] = "not-applicable"
    return audit | {"findings": findings}


AUDIT: Upgrades = {1: _audit_2}  # version 3 only added the findings on the pipeline
