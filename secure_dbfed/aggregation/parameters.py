"""The public constants of encrypted aggregation. Importing them does not load SEAL."""

from typing import Annotated

from pydantic import Field

from secure_dbfed.errors import InputError

DEGREE = 4096
CIPHER_BITS = 60
WORD_BITS = 48  # the plain modulus is 2 to this power
CHECK_WORDS = 7
DATA_WORDS = DEGREE - CHECK_WORDS

SECURITY_BITS = 192
SCHEME = f"BFV (degree {DEGREE}, {CIPHER_BITS}-bit modulus, additions only)"

# Each client's rounding adds up to 2**-24 of a bound, so this many stay within 1e-5. Their carries
# fit the 7 bits that a limb leaves free, and their noise is 55 deviations short of SEAL's limit.
MOST_CLIENTS = 128

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,47}$"  # of a site
Name = Annotated[str, Field(pattern=NAME_PATTERN)]


def require_site_count(sites: int) -> None:
    if not 2 <= sites <= MOST_CLIENTS:
        raise InputError(
            f"Encryption takes 2 to {MOST_CLIENTS} sites, not {sites}. "
            "Change the number of sites, or leave out --encrypt."
        )
