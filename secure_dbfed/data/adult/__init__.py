"""UCI Adult, the embedded default. NOTICE.txt has its credit and licence."""

from pathlib import Path

TRAIN = Path(__file__).with_name("adult.data.gz")
TEST = Path(__file__).with_name("adult.test.gz")
SCHEMA = Path(__file__).with_name("schema.toml")
