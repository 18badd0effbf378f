"""The public constants of encrypted aggregation. Importing them does not load SEAL."""

DEGREE = 4096
CIPHER_BITS = 60
WORD_BITS = 48  # the plain modulus is 2 to this power

SECURITY_BITS = 192
SCHEME = f"BFV (degree {DEGREE}, {CIPHER_BITS}-bit modulus, additions only)"
THREAT_MODEL = (
    "A coordinator that follows the protocol learns no update or statistic, but the sites share "
    "one key, so a coordinator that colludes with any site can read every upload."
)

# Each client's rounding adds up to 2**-24 of a bound, so this many stay within 1e-5. Their carries
# fit the 7 bits that a limb leaves free, and their noise is 55 deviations short of SEAL's limit.
MOST_CLIENTS = 128
