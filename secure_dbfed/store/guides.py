"""The README.txt of a run's folders, which says what may be handed on."""

_SHARED_FILES = """\
  model.safetensors       the model
  report.html             the model card
  report.json             its figures, for programs
  effects.csv             each column's curve, if the model is additive
  schema.toml             how the columns become inputs
  config.toml             the settings, with the paths of the data
"""

_EXACT_FILES = """\
  predictions.csv         the test rows' labels and groups
  scores.csv              the same, with each row's site and probabilities
  curves.csv              the learning curves, as exact figures
  metrics.json            your own metrics, where ε covers the test rows
  personal.json           after `secure-dbfed personalize`: each site's own calibration
  run.json                a hash of the data, and warnings that quote cells
  checksums.json          by which --resume finds damaged results, to rebuild them
  checkpoint.safetensors  each site's own state
  federation.json, attendance.json, checkpoint-earlier.safetensors
                          after `secure-dbfed join`: the sites, who was there when, and the round
                          before the last
  targets.safetensors     with --fair, summed counts and the test rows' outputs and labels
  local.safetensors       after `secure-dbfed adapt`: each site's own networks, without noise
  round-first.safetensors, round-last.safetensors
                          the global weights as those rounds began, for `secure-dbfed attack`
  audit.json, audit.html  what `secure-dbfed attack` found; the page holds real records
  audit-shareable.html    the audit's summary, without any record
"""

UNPROTECTED_GUIDE = f"""\
This folder holds one run of secure-dbfed without --dp-epsilon, so nothing here is protected.

These can reveal training rows, and report.json describes even a group of one person:
{_SHARED_FILES}
Keep at the site:
{_EXACT_FILES}"""

SHARED_GUIDE = f"""\
This folder holds one run of secure-dbfed under differential privacy. It may be handed on whole,
once you accept what report.json lists under privacy.not_covered.

The exact data is in a private folder, which stays with its owner. That lies beside this one with
the ending .private, unless --private-out moved it. Using the model does not need it.

{_SHARED_FILES}\
  run-id.json             a random id, by which the run knows its private folder
"""

PRIVATE_GUIDE = f"""\
This is the private folder of a run or a sweep of secure-dbfed. NEVER HAND IT ON.
It holds exact data that no ε covers. Resuming, `attack` and `personalize` need it, so move it
together with the folder that has the same run-id.json.

  ledger/                 the privacy budget spent; never edit, delete or roll it back
{_EXACT_FILES}\
  sweep.json, runs/       of a sweep: a hash of the data, and each private run's own files
"""

# A sweep that began with an earlier release keeps all of a run's files in one folder.
ONE_FOLDER_GUIDE = f"""\
This folder holds one run of secure-dbfed, with its exact data. Do not hand it on whole.

May be shared, once you accept what report.json lists under privacy.not_covered. Keep report.json
itself, which describes even a group of one person:
{_SHARED_FILES}
Keep at the site:
  ledger/                 the privacy budget spent; never edit, delete or roll it back
{_EXACT_FILES}"""

DESCRIPTION_GUIDE = """\
This folder holds what `secure-dbfed describe` found. Nothing was trained.

  schema.toml             the agreed schema, for --schema. Fill in its units and meanings
  report.html             the cohort table and the site checks
  report.json             their figures, for programs
  config.toml             the settings, with the paths of the data

With --dp-epsilon it may be handed on whole, once you accept what report.json lists under
privacy.not_covered. The ledgers are in a private folder, which stays with its owner. Without
--dp-epsilon nothing here is protected, and report.json describes even a group of one person.
"""

VALIDATION_GUIDE = """\
This folder holds the validation of an existing model by secure-dbfed. Nothing was trained.

  report.html             the verdict, the drift in the inputs and the figures
  report.json             those figures, for programs
  schema.toml             how the rows were read
  config.toml             the settings, with the paths of the data

With --dp-epsilon it may be handed on whole, once you accept what report.json lists under
privacy.not_covered. The ledgers are in a private folder, which stays with its owner. Without
--dp-epsilon share only report.html, since report.json describes even a group of one person.
"""
