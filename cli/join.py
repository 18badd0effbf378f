"""`secure-dbfed join`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from secure_dbfed.cli import options
from secure_dbfed.cli.deploying import KitPath, narrating, require_flare, warn_briefly
from secure_dbfed.cli.output import show, tell, warn
from secure_dbfed.config.groups import MachineSettings, ReadingSettings, names_in
from secure_dbfed.errors import InputError

if TYPE_CHECKING:
    from secure_dbfed.deploy.policy import Policy


@options.with_settings(
    [
        "test",
        "test_after",
        "image_column",
        "person",
        "purpose",
        *names_in(ReadingSettings, MachineSettings),
    ]
)
def join(
    kit: KitPath,
    data: Annotated[Path, typer.Option(help="This site's table.")],
    policy: Annotated[Path, typer.Option(help="A TOML file of what this site accepts.")],
    schema: Annotated[
        Path | None,
        typer.Option(help="The agreed schema. Default: draft one, or use the last that was."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Take part only if this is the target.")
    ] = None,
    identity: Annotated[
        Path | None, typer.Option(help="This site's identity, from keygen --site.")
    ] = None,
    roster: Annotated[
        Path | None, typer.Option(help="All sites' public keys, from roster.")
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(help="A local copy of the ImageNet weights, if a run uses them.")
    ] = None,
    wait: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="How long the coordinator may be away.")
    ] = 600,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: under runs/.")] = None,
    unlabelled: Annotated[
        bool,
        typer.Option("--unlabelled", help="The rows have no labels; join only to be adapted to."),
    ] = False,
    validate: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="Join only to validate this model, and pass it on."),
    ] = None,
    as_json: options.Json = False,
    **settings: Any,
) -> None:
    """Take part in a federation as a site, on your own terms, to the end of one run."""
    own = options.stated(settings | {"data": data, "schema": schema, "target": target})
    require_flare()
    from secure_dbfed.deploy import joining
    from secure_dbfed.deploy.flare.process import keep_pandas_from_arrow
    from secure_dbfed.deploy.kit import Kit
    from secure_dbfed.deploy.policy import Policy
    from secure_dbfed.deploy.site_settings import inspect
    from secure_dbfed.report.blocks import headlines
    from secure_dbfed.results.pages import verdicts_of
    from secure_dbfed.store.folder import RunFolder

    keep_pandas_from_arrow()
    site, rules = Kit.read(kit, "site"), Policy.read(policy)
    warn(site.expiry_warnings())
    site.require_outside(
        data,
        own.get("test"),
        schema,
        policy,
        identity,
        roster,
        rules.ledger,
        out or Path("runs"),
        own.get("private_out"),
    )
    site_settings = inspect(
        site.card.name,
        own | ({"pretrained": weights} if weights else {}),
        rules,
        out,
        site.path,
        identity=identity,
        roster=roster,
        unlabelled=unlabelled,
        validated=validate,
    )
    if site_settings.roster:
        tell(f"The roster's fingerprint is {site_settings.roster.fingerprint}.")
    _tell_terms(
        policy,
        rules,
        resuming=RunFolder(site_settings.out, site_settings.private_out).membership.exists(),
    )
    with narrating("The same join command continues the run.") as narrate:
        folder = joining.join(site, site_settings, wait, narrate)
    report = RunFolder(folder).read_report()
    show(report, as_json, lambda content: headlines(verdicts_of(content)))
    warn_briefly(report)
    if (saved := RunFolder(folder, site_settings.private_out)).is_split:
        tell(f"Keep {saved.private} to yourself: it holds exact data and the ledgers.")
    tell(f"Saved in {folder}. Open {saved.page}")


def _tell_terms(path: Path, policy: "Policy", *, resuming: bool) -> None:
    from secure_dbfed.deploy.policy import USUAL_LEDGER
    from secure_dbfed.report.protection import lifetime_text
    from secure_dbfed.store.report import Lifetime

    if not policy.needs_privacy:
        warn([f"{path} sets no ε, so this site accepts runs that can reveal its rows."])
    if not (lifetime := policy.lifetime):
        if (ledger := path.parent / USUAL_LEDGER).exists():
            warn([f"{path} sets no lifetime_epsilon, so {ledger} will not count this run."])
    elif not lifetime.path.exists():
        warn([f"{lifetime.path} is new. If this site has spent budget before, restore it now."])
    else:
        balance = Lifetime.model_validate(lifetime.balance())
        if balance.counted_epsilon > balance.epsilon and not resuming:
            raise InputError(f"{lifetime_text(balance)} That leaves nothing for another run.")
        tell(lifetime_text(balance))
