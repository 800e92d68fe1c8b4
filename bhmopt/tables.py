"""The former home of `bhmopt.data`, until its last importers have moved."""

from bhmopt.data.cells import is_code, label_text, labelled
from bhmopt.data.columns import named_table
from bhmopt.data.tables import numeric_table, paired_tables
from bhmopt.errors import listing

__all__ = ["is_code", "label_text", "labelled", "listing", "named_table", "numeric_table", "paired_tables"]
