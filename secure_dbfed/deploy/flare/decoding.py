"""What a site lets FLARE's serialiser make of a message.

Left alone, it builds many kinds of object, and stores attached files. One of those objects names a
file, whose content it sends when the object is echoed in a reply, as a task's cookies are.
"""

from typing import Any

from nvflare.fuel.utils.fobs import fobs, lobs
from nvflare.fuel.utils.fobs.datum import Datum, DatumManager

_GENERIC = "nvflare.fuel.utils.fobs.decomposer"
# The types in a run's messages, with the decoder of each: a message names that too.
DECODERS = {
    "nvflare.apis.fl_context.FLContext": (
        "nvflare.apis.utils.decomposers.flare_decomposers.ContextDecomposer"
    ),
    "nvflare.apis.job_def.JobMetaKey": f"{_GENERIC}.EnumTypeDecomposer",
    "nvflare.apis.shareable.Shareable": f"{_GENERIC}.DictDecomposer",
    "nvflare.fuel.utils.fobs.datum.DatumRef": f"{_GENERIC}.DataClassDecomposer",  # a large value
    "nvflare.private.admin_defs.Message": f"{_GENERIC}.DataClassDecomposer",
}


def restrict_decoding() -> None:
    unpack, externalize = fobs.Packer.unpack, DatumManager.externalize

    def unpack_known(packer: Any, value: Any) -> Any:
        if isinstance(value, dict) and fobs.FOBS_TYPE in value:
            named = value[fobs.FOBS_TYPE], value.get(fobs.FOBS_DECOMPOSER)
            if named not in DECODERS.items():
                _refuse()
        return unpack(packer, value)

    def externalize_values(manager: Any, value: Any) -> Any:
        return _refuse() if isinstance(value, Datum) else externalize(manager, value)

    fobs.Packer.unpack, DatumManager.externalize = unpack_known, externalize_values
    lobs.get_datum_dir = lobs.get_dot_handler = _refuse  # attached files, and downloads


def _refuse(*_: Any) -> Any:
    raise ValueError("The message holds something that no run needs.")
