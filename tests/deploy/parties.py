"""Sites and a coordinator that talk in this process, with no transport between them."""

from dataclasses import dataclass, field

import pandas as pd
import tomli_w

from secure_dbfed.aggregation.identities import Identity, Roster
from secure_dbfed.data.schema import Column, Schema
from secure_dbfed.deploy.coordinator import SilenceError, coordinate
from secure_dbfed.deploy.participant import Participant
from secure_dbfed.deploy.policy import Policy
from secure_dbfed.deploy.record import offer_of
from secure_dbfed.deploy.site_settings import inspect
from tests.samples import patients

SITES = ("north", "south", "west")
FIVE = (*SITES, "east", "centre")
QUICK = {"rounds": 3, "local_epochs": 1, "batch_size": 64, "lr": 0.03}
PRIVATE = QUICK | {"dp_epsilon": 8}
SUMMED = PRIVATE | {"local_epochs": None, "local_steps": 1}
SHARED = SUMMED | {"rounds": 6, "encrypt": True, "noise": "shared"}

WAIVERS = {"lifetime_epsilon": "none", "require_encryption": False}

SCHEMA = Schema(
    public=True,
    target="outcome",
    sensitive=("sex",),
    columns=(
        Column(name="age", type="number", min=20, max=90),
        Column(name="dose", type="number", min=0, max=5),
        Column(name="ward", type="category", categories=("east", "north", "west")),
        Column(name="sex", type="category", categories=("Female", "Male")),
        Column(name="outcome", type="category", categories=("no", "yes")),
    ),
)


def write_sites(folder, rows=(300, 300, 300)):
    """Each site's rows, test rows, identity and lenient policy, the schema and the roster."""
    folder.mkdir(exist_ok=True)
    for seed, (site, count) in enumerate(zip(FIVE, rows, strict=False)):
        patients(count, seed).to_csv(folder / f"{site}.csv", index=False)
        patients(100, seed + 10).to_csv(folder / f"{site}-test.csv", index=False)
        set_policy(folder, site)
    (folder / "schema.toml").write_text(SCHEMA.to_toml())
    return write_roster(folder, FIVE[: len(rows)])


def change(folder, site, edit):
    edit(pd.read_csv(folder / f"{site}.csv")).to_csv(folder / f"{site}.csv", index=False)


def set_policy(folder, site, **rules):
    (folder / f"{site}-policy.toml").write_text(tomli_w.dumps(WAIVERS | rules))


def write_roster(folder, sites=SITES):
    for site in sites:
        (folder / f"{site}.identity").unlink(missing_ok=True)
        Identity.generate(site).write(folder / f"{site}.identity")
    keys = {site: Identity.read(folder / f"{site}.identity").public_key for site in sites}
    (folder / "roster.toml").write_text(Roster(sites=keys).to_toml())
    return folder


def write_sharing_sites(folder, sites=FIVE):
    """Of unequal sizes, with a roster and policies that allow shared noise."""
    write_sites(folder, (300, 120, 500, 200, 300)[: len(sites)])
    for site in sites:
        set_policy(folder, site, allow_shared_noise=True, colluding_sites=1)
    return folder


def keys_of(folder, site):
    return {"identity": folder / f"{site}.identity", "roster": folder / "roster.toml"}


def settings_at(folder, site, out="run", **changed):
    own = {
        "data": folder / f"{site}.csv",
        "test": folder / f"{site}-test.csv",
        "schema": folder / "schema.toml",
        "device": "cpu",
    } | keys_of(folder, site)
    own = {name: value for name, value in (own | changed).items() if value is not None}
    known_by = {name: own.pop(name, None) for name in ("identity", "roster")}
    known_by["unlabelled"] = own.pop("unlabelled", False)
    known_by["validated"] = own.pop("validated", None)
    policy = Policy.read(folder / f"{site}-policy.toml")
    notes = folder / f"{site}-notes"
    notes.mkdir(exist_ok=True)
    site_settings = inspect(site, own, policy, folder / f"{out}-{site}", notes, **known_by)
    site_settings.pinned_run.unlink(missing_ok=True)  # as each call of join does
    return site_settings


def offer_in(folder, settings, sites=SITES):
    return offer_of(settings | {"schema": folder / "schema.toml"}, sites, ())


@dataclass
class Attempt:
    """A line to new participants. `cut(site, request)` says where it breaks, before delivery."""

    site_settings: dict
    cut: object = None
    back_after: int | None = None  # the round after which an absent site wants in
    replies: list = field(default_factory=list)
    told: dict = field(default_factory=dict)

    def __post_init__(self):
        self.told = {name: [] for name in (*self.site_settings, "coordinator")}
        self.participants = {
            site: Participant(site_settings, self.told[site].append)
            for site, site_settings in self.site_settings.items()
        }

    @property
    def sites(self):
        return tuple(self.participants)

    def is_anyone_back(self):
        return any(
            e.round == self.back_after for e in self.told["coordinator"] if e.kind == "round"
        )

    def broadcast(self, request, sites, *, briefly=False):
        replies = {}
        for site in sites:
            participant = self.participants[site]
            if self.cut and self.cut(site, request.content()):
                raise SilenceError(f"{site} is gone")
            replies[site] = participant.answer(request)
        self.replies += replies.values()
        return replies

    def run(self, offer):
        try:
            coordinate(self, offer, self.told["coordinator"].append)
        finally:
            for participant in self.participants.values():
                participant.close()
        return self.told["coordinator"][-1].result

    def failure_at(self, site):
        (text,) = [event.text for event in self.told[site] if event.kind == "failed"]
        return text


def attempt(folder, out="run", cut=None, sites=SITES, back_after=None, **changed_at):
    """`north={"roster": path}` changes what that site brings."""
    sites = {site: settings_at(folder, site, out, **changed_at.get(site, {})) for site in sites}
    return Attempt(sites, cut, back_after)


def simulated(folder, settings):
    """The same settings for `train`, on the same rows."""
    tests = [(folder / f"{site}-test.csv").read_text().splitlines() for site in SITES]
    lines = [tests[0][0], *(line for own in tests for line in own[1:])]
    (folder / "test.csv").write_text("\n".join(lines) + "\n")
    files = {"data": [folder / f"{site}.csv" for site in SITES], "test": folder / "test.csv"}
    return settings | files | {"schema": folder / "schema.toml", "device": "cpu"}
